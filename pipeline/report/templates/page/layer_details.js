// Fills the panel under a layer's row.

let allDetails;

function layerDetails() {
  return allDetails ??= unpacked("layer-details");
}

function detailTable([title, header, lines], meanings) {
  const head = element("tr", {}, ...header.map(name => element("th", {title: meanings[title][name]}, name)));
  const body = lines.map(line => element("tr", {}, ...line.map(text => element("td", {}, text))));
  return element("section", {}, element("h4", {}, title), element("table", {}, head, ...body));
}

function findingLine([severity, code, message, advice]) {
  const label = element("span", {className: `tag marked ${severity}`}, code);
  const typeset = pieces => pieces.map((text, at) => at % 2 ? element("code", {}, text) : text);
  return element("p", {}, label, " ", ...typeset(message), " ", element("span", {className: "muted"}, ...typeset(advice)));
}

async function fillDetails(panel, position) {
  const {layers, meanings, note} = await layerDetails();
  const layer = layers[position];
  const source = layer.source ? ["called at ", element("code", {className: "source"}, layer.source)] : ["source line unknown"];
  panel.append(element("p", {}, element("b", {}, layer.covers.join(" + ")), layer.call ? ` (call ${layer.call})` : "", " · ", ...source));
  panel.append(...layer.findings.map(findingLine));
  const sets = [
    ["Histograms", "Counts, on a log scale. Dashed lines are the ends of the quantizer's range.", layer.histograms.map(histogramPlot)],
    ["Ranges by channel", "A bar spans a channel's values. Lines are the ends of the quantizer's range.", layer.channels.map(channelPlot)],
  ];
  const gallery = panel.appendChild(element("div", {className: "gallery"}));
  for (const [title, caption, plots] of sets.filter(set => set[2].length)) {
    const plotted = element("div", {className: "plots"}, ...plots);
    gallery.append(element("section", {}, element("h4", {}, title), element("p", {className: "muted"}, caption), plotted));
  }
  if (note) panel.append(element("p", {className: "muted"}, note));
  panel.append(element("div", {className: "tables"}, ...layer.tables.map(each => detailTable(each, meanings))));
  panel.dataset.state = "drawn";
}
