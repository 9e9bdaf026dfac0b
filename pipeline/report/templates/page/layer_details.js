// Fills the panel under a layer's row.

const VALUES = "#0a84d0", RANGE = "#d55e00";
let allDetails;

function layerDetails() {
  return allDetails ??= unpacked("layer-details");
}

function rangeLines(axis, range) {
  const other = axis === "x" ? "y" : "x";
  return (range ?? []).filter(end => end !== null).map(end => ({
    type: "line", [`${axis}0`]: end, [`${axis}1`]: end, [`${other}0`]: 0, [`${other}1`]: 1, [`${other}ref`]: "paper",
    line: {color: RANGE, width: 1.6, dash: "dash"},
  }));
}

function spanning(values) {
  const known = values.filter(value => value !== null && value !== undefined);
  const [low, high] = [Math.min(...known), Math.max(...known)];
  const margin = 0.04 * (high - low) || 1;
  return [low - margin, high + margin];
}

function rangeText(range) {
  return range ? `range ${range.map(end => Number(end?.toPrecision(3))).join(" to ")}` : "";
}

function histogramPlot({title, counts, low, high, range, note, is_widest}) {
  const width = (high - low) / counts.length || 1;
  const bars = {type: "bar", x: counts.map((_, bin) => low + (bin + 0.5) * width), y: counts, width, marker: {color: VALUES}, hoverinfo: "x+y"};
  return {
    kind: "histogram", title, note: [note, (is_widest ? "widest " : "") + rangeText(range)].filter(Boolean).join(", "), data: [bars],
    layout: {
      xaxis: {range: spanning([low, high, ...range ?? []]), zeroline: false},
      yaxis: {type: "log", range: [-0.3, Math.log10(Math.max(...counts, 1)) + 0.2], dtick: Math.max(...counts) > 1e5 ? 2 : 1},
      shapes: rangeLines("x", range),
    },
  };
}

function channelPlot({title, low, high, floor, ceiling, range, count, width}) {
  const x = (low ?? floor).map((_, bar) => bar * width + (width - 1) / 2);
  const data = [floor, ceiling].filter(Boolean).map(y => ({
    x, y, mode: x.length > 1 ? "lines" : "markers", line: {color: RANGE, width: 1.2, shape: "hvh"}, hoverinfo: "x+y",
  }));
  if (low) {
    const hovertext = low.map((value, bar) => `${width > 1 ? "channels from" : "channel"} ${bar * width}: ${value} to ${high[bar]}`);
    data.unshift({type: "bar", x, base: low, y: high.map((value, bar) => value - low[bar]), marker: {color: VALUES}, hovertext, hoverinfo: "text"});
  }
  const notes = [`${count} ${count === 1 ? "channel" : "channels"}`, width > 1 && `${width} to a bar`, floor ? "each with its own range" : rangeText(range)];
  return {
    kind: "channels", title, note: notes.filter(Boolean).join(", "), data,
    layout: {
      xaxis: {showgrid: false, zeroline: false, ...count <= 8 && {dtick: 1}},
      yaxis: {range: spanning([low, high, floor, ceiling, range].flat())},
      bargap: x.length > 64 ? 0 : 0.2,
      shapes: rangeLines("y", range),
    },
  };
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
  const drawings = [];
  const gallery = panel.appendChild(element("div", {className: "gallery"}));
  for (const [title, caption, plots] of sets.filter(set => set[2].length)) {
    const figures = plots.map(plot => {
      const frame = element("div", {className: "chart"});
      drawings.push(() => frame.isConnected && draw(frame, plot.data, {...plot.layout, showlegend: false, margin: {t: 4, r: 8, b: 22, l: 36}}));
      const label = element("figcaption", {}, plot.title, element("p", {className: "muted"}, plot.note));
      return element("figure", {className: plot.kind}, label, frame);
    });
    const plotted = element("div", {className: "plots"}, ...figures);
    gallery.append(element("section", {}, element("h4", {}, title), element("p", {className: "muted"}, caption), plotted));
  }
  if (note) panel.append(element("p", {className: "muted"}, note));
  panel.append(element("div", {className: "tables"}, ...layer.tables.map(each => detailTable(each, meanings))));
  for (const drawing of drawings) await drawing();
  panel.dataset.state = "drawn";
}
