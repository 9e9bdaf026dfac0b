// Keeps the page's state in its address, as #TARGET&key=value, so that a reload, Back and a sent
// link all show the same thing. TARGET is the id of the element that the reader is taken to.

const address = {
  watchers: [],
  read() {
    const [, target = "", query] = location.hash.match(/^#?(?:([^&=]*)(?:&|$))?(.*)/);
    return {target: new URLSearchParams(`id=${target}`).get("id"), state: new URLSearchParams(query)};
  },
  get(key) {
    return this.read().state.get(key) ?? "";
  },
  list(key) {
    return this.get(key).split(",").filter(Boolean);
  },
  // An empty value removes its key. Only following a link adds an entry to the history.
  set(changes, target = this.read().target, method = "replaceState") {
    const {state} = this.read();
    for (const [key, value] of Object.entries(changes)) String(value) ? state.set(key, value) : state.delete(key);
    const hash = [encodeURIComponent(target), String(state).replaceAll("%2C", ",")].filter(Boolean).join("&");
    history[method]({}, "", `${location.href.split("#")[0]}#${hash}`);
    this.watchers.forEach(watcher => watcher());
  },
  watch(watcher) {
    this.watchers.push(watcher);
    watcher();
  },
};

// Opens the address's target, scrolls to it and gives it the keyboard's focus.
function showTarget() {
  const target = document.getElementById(address.read().target);
  if (!target) return;
  if (target.matches("tr[data-covers]")) return showLayer(target);
  for (let fold = target.closest("details"); fold; fold = fold.parentElement.closest("details")) fold.open = true;
  const focus = target.querySelector(":scope > summary") ?? Object.assign(target, {tabIndex: -1});
  focus.focus({preventScroll: true});
  target.scrollIntoView();
}

const leftFrom = new Map();  // for each address, the link by which the reader left it
function goTo(id, link = document.activeElement) {
  leftFrom.set(location.hash, link);
  address.set({}, id, "pushState");
  showTarget();
}

addEventListener("click", event => {
  const link = event.target.closest("a[href^='#']");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  goTo(decodeURIComponent(link.getAttribute("href").slice(1)), link);
});
// After Back the browser restores the scroll position. An address that was typed has none.
addEventListener("popstate", ({state}) => {
  address.watchers.forEach(watcher => watcher());
  if (state) leftFrom.get(location.hash)?.focus({preventScroll: true});
  else loaded.then(showTarget);
  history.replaceState({}, "");
});
history.replaceState({}, "");
loaded.then(showTarget).then(() => { document.body.dataset.address = "shown"; });

const stages = [...document.querySelectorAll("details[data-stage]")];
const openStages = () => stages.filter(each => each.open).map(each => each.dataset.stage).join();
let stagesShown = "";
address.watch(() => {
  if (stagesShown === address.get("stages")) return;
  stagesShown = address.get("stages");
  for (const each of stages) each.open = address.list("stages").includes(each.dataset.stage);
});
for (const stage of stages) stage.addEventListener("toggle", () => {
  if (openStages() !== address.get("stages")) address.set({stages: openStages()}, stage.open ? stage.id : "stages");
});
