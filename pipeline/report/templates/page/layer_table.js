// Sorts and filters the table of layers, and opens its rows.

const table = document.getElementById("layer-table");
const headings = [...table.tHead.rows[1].cells];
const [filter, choice, count, more] = ["filter", "choice", "count", "more"].map(name => document.getElementById(`layer-${name}`));
const rows = [...table.tBodies[0].rows];
const opened = new Map();  // a layer's row, and the row of its details
const words = new Intl.Collator("en", {numeric: true});
let ordered = rows;
let limit = Number(table.dataset.rows);

function searchText(row) {
  const cells = [...row.cells].filter(cell => !cell.matches(".number, .bar"));
  return [row.dataset.covers, ...cells.map(cell => cell.textContent)].join(" ").toLowerCase();
}

function show() {
  const wanted = filter.value.toLowerCase().split(/\s+/).filter(Boolean);
  let matches = 0;
  for (const row of ordered) {
    const fits = (!choice.value || row.dataset.flags.split(" ").includes(choice.value))
      && wanted.every(word => (row.searchText ??= searchText(row)).includes(word));
    row.hidden = !fits || ++matches > limit;
    if (opened.has(row)) opened.get(row).hidden = row.hidden;
  }
  const all = `${rows.length.toLocaleString("en")} ${rows.length === 1 ? "layer" : "layers"}`;
  const found = matches < rows.length ? `${matches.toLocaleString("en")} of ${all} match` : all;
  count.textContent = matches > limit ? `${found}. The first ${limit} are shown.` : `${found}.`;
  more.hidden = matches <= limit;
}

// What was not measured goes last, whichever way a column is sorted.
function sortBy(heading) {
  const column = headings.indexOf(heading);
  const isNumber = heading.classList.contains("number");
  const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  const keyed = rows.map(row => {
    const {dataset, textContent} = row.cells[column];
    const text = textContent.trim();
    return [row, isNumber ? Number(dataset.order) : text === "" || text === "–" ? NaN : text];
  });
  const known = keyed.filter(([, key]) => !Number.isNaN(key));
  known.sort(([, a], [, b]) => sign * (isNumber ? (a > b) - (a < b) : words.compare(a, b)));
  ordered = [...known, ...keyed.filter(([, key]) => Number.isNaN(key))].map(([row]) => row);
  headings.forEach(each => each.removeAttribute("aria-sort"));
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  table.tBodies[0].append(...ordered.flatMap(row => opened.has(row) ? [row, opened.get(row)] : [row]));
  show();
}

function toggle(row) {
  const details = opened.get(row);
  row.querySelector("button").setAttribute("aria-expanded", !details);
  if (details) {
    details.querySelectorAll(".js-plotly-plot").forEach(plot => Plotly.purge(plot));
    details.remove();
    opened.delete(row);
    return;
  }
  const panel = element("div", {className: "panel"});
  opened.set(row, element("tr", {className: "details"}, element("td", {colSpan: headings.length}, panel)));
  row.after(opened.get(row));
  fillDetails(panel, rows.indexOf(row));
}

function revealLayer(number) {
  const row = rows[number - 1];
  if (row.hidden) {
    filter.value = choice.value = "";
    limit = Math.max(limit, ordered.indexOf(row) + 1);
    show();
  }
  if (!opened.has(row)) toggle(row);
  document.getElementById("layers").scrollIntoView();
  layerDetails().then(nextFrame).then(() => {
    table.parentElement.scrollTop = row.offsetTop - table.tHead.offsetHeight;
  });
}

table.addEventListener("click", ({target}) => {
  const heading = target.closest("th");
  const row = target.closest("tr[data-covers]");
  if (headings.includes(heading)) sortBy(heading);
  else if (row && (target.closest("button") || getSelection().isCollapsed)) toggle(row);
});
filter.addEventListener("input", show);
choice.addEventListener("change", show);
more.addEventListener("click", () => { limit = Infinity; show(); });
document.querySelectorAll("a[data-layer]").forEach(link => link.addEventListener("click", event => {
  event.preventDefault();
  revealLayer(link.dataset.layer);
}));
show();
performance.mark("table");
