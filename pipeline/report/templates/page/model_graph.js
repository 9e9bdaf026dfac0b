// Keeps the graph's colouring and its unfolded modules in the address, and works its buttons.
{
  const graph = document.getElementById("model-graph");
  const modules = [...graph.querySelectorAll(".module")];
  const choices = [...graph.querySelectorAll("[name=colour]")];
  const unfolded = () => modules.filter(it => it.open).map(it => it.dataset.module).join(".") || "none";
  const atFirst = unfolded();
  const remember = () => address.set({unfolded: unfolded() === atFirst ? "" : unfolded()}, "graph");

  address.watch(() => {
    const wanted = new Set((address.get("unfolded") || atFirst).split("."));
    modules.forEach(it => { it.open = wanted.has(it.dataset.module); });
    const choice = choices.find(it => it.value === address.get("colour")) ?? choices[0];
    if (choice) choice.checked = true;
  });

  graph.addEventListener("change", ({target}) => address.set({colour: target === choices[0] ? "" : target.value}, "graph"));
  graph.addEventListener("click", event => {
    const module = event.target.closest("summary")?.parentElement;
    if (!module) return;
    event.preventDefault();  // the browser would unfold it only after the address is written
    module.open = !module.open;
    remember();
  });

  const buttons = document.getElementById("graph-buttons");
  buttons.hidden = false;
  buttons.addEventListener("click", ({target}) => {
    if (!target.value) return;
    const shades = `.node:not(summary) > [data-by="${choices.findIndex(it => it.checked)}"]`;
    const worst = [3, 2, 1].map(level => [...graph.querySelectorAll(`${shades}[data-level="${level}"]`)]).find(it => it.length) ?? [];
    modules.forEach(it => { it.open = target.value === "worst" ? worst.some(layer => it.contains(layer)) : target.value === "all"; });
    remember();
    if (target.value === "worst") worst[0]?.scrollIntoView({block: "nearest", inline: "nearest"});
  });
}
