// Sorts and filters the table of layers, and opens its rows. The controls only change the address,
// and the table is drawn from the address.

const table = document.getElementById("layer-table");
const headings = [...table.tHead.rows[1].cells];
const [filter, choice, count, more] = ["filter", "choice", "count", "more"].map(name => document.getElementById(`layer-${name}`));
const rows = [...table.tBodies[0].rows];
const opened = new Map();  // from a layer's row to the row with its details
const words = new Intl.Collator("en", {numeric: true});
let ordered = rows, sortedBy = "";

const numberOf = row => row.id.replace("layer-", "");

function searchText(row) {
  const cells = [...row.cells].filter(cell => !cell.matches(".number, .bar"));
  return [row.dataset.covers, row.dataset.codes, ...cells.map(cell => cell.textContent)].join(" ").toLowerCase();
}

function filterRows() {
  const wanted = filter.value.toLowerCase().split(/\s+/).filter(Boolean);
  const limit = address.get("all") ? Infinity : Number(table.dataset.rows);
  let matches = 0;
  for (const row of ordered) {
    const fits = (!choice.value || row.dataset.flags.split(" ").includes(choice.value))
      && wanted.every(word => (row.searchText ??= searchText(row)).includes(word));
    row.hidden = !fits || (++matches > limit && !opened.has(row));
    if (opened.has(row)) opened.get(row).hidden = row.hidden;
  }
  const all = `${rows.length.toLocaleString("en")} ${rows.length === 1 ? "layer" : "layers"}`;
  const found = matches < rows.length ? `${matches.toLocaleString("en")} of ${all} match` : all;
  count.textContent = matches > limit ? `${found}. The first ${limit} are shown.` : `${found}.`;
  more.hidden = matches <= limit;
}

// `order` is a column's number from 1, negative for descending. Cells without a value always go last.
function sortRows(order) {
  const column = Math.abs(order) - 1, sign = Math.sign(order), heading = headings[column];
  headings.forEach(each => each.removeAttribute("aria-sort"));
  ordered = rows;
  if (heading) {
    const isNumber = heading.classList.contains("number");
    const keyed = rows.map(row => {
      const {dataset, textContent} = row.cells[column];
      const text = textContent.trim();
      return [row, isNumber ? Number(dataset.order) : text === "" || text === "–" ? NaN : text];
    });
    const known = keyed.filter(([, key]) => !Number.isNaN(key));
    known.sort(([, a], [, b]) => sign * (isNumber ? (a > b) - (a < b) : words.compare(a, b)));
    ordered = [...known, ...keyed.filter(([, key]) => Number.isNaN(key))].map(([row]) => row);
    heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  }
  table.tBodies[0].append(...ordered.flatMap(row => opened.has(row) ? [row, opened.get(row)] : [row]));
}

function toggle(row) {
  const details = opened.get(row);
  row.querySelector("button").setAttribute("aria-expanded", !details);
  if (details) {
    details.remove();
    opened.delete(row);
    return;
  }
  const panel = element("div", {className: "panel"});
  opened.set(row, element("tr", {className: "details"}, element("td", {colSpan: headings.length}, panel)));
  row.after(opened.get(row));
  fillDetails(panel, rows.indexOf(row));
}

function setOpen(row, isOpen) {
  const others = address.list("open").filter(number => number !== numberOf(row));
  address.set({open: isOpen ? [...others, numberOf(row)] : others}, isOpen ? row.id : "layers");
}

function showLayer(row) {
  setOpen(row, true);
  if (row.hidden) address.set({filter: "", only: ""});
  row.querySelector("button").focus({preventScroll: true});
  document.getElementById("layers").scrollIntoView();
  layerDetails().then(nextFrame).then(() => {
    table.parentElement.scrollTop = row.offsetTop - table.tHead.offsetHeight;
  });
}

address.watch(() => {
  if (filter.value !== address.get("filter")) filter.value = address.get("filter");
  choice.value = address.get("only");
  if (choice.selectedIndex < 0) choice.value = "";
  if (sortedBy !== address.get("sort")) sortRows(Number(sortedBy = address.get("sort")));
  const open = new Set(address.list("open"));
  for (const row of rows) if (open.has(numberOf(row)) !== opened.has(row)) toggle(row);
  filterRows();
});

table.addEventListener("click", ({target}) => {
  const column = headings.indexOf(target.closest("th")) + 1;
  const row = target.closest("tr[data-covers]");
  if (column) address.set({sort: sortedBy === String(column) ? -column : column}, "layers");
  else if (row && (target.closest("button") || getSelection().isCollapsed)) setOpen(row, !opened.has(row));
});
filter.addEventListener("input", () => address.set({filter: filter.value}, "layers"));
choice.addEventListener("change", () => address.set({only: choice.value}, "layers"));
more.addEventListener("click", () => address.set({all: 1}, "layers"));
performance.mark("table");
