// Draws the histograms and the channels' ranges in a layer's details. Styles are in charts.css.

const VALUES = "#0a84d0", RANGE = "#d55e00";

function svgElement(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  Object.entries(attributes).forEach(([name, value]) => made.setAttribute(name, value));
  made.append(...children);
  return made;
}

const brief = value => String(Number(value?.toPrecision(3)));
const known = values => values.flat().filter(value => value !== null && value !== undefined);
const rangeText = range => range ? `range ${range.map(brief).join(" to ")}` : "";

// An axis that holds the values, with at most four ticks at round numbers.
function spanning(values, leastStep = 0) {
  const [least, most] = [Math.min(...known(values)), Math.max(...known(values))];
  const margin = 0.04 * (most - least) || 1;
  const [low, high] = [least - margin, most + margin];
  const wanted = Math.max((high - low) / 4, leastStep);
  const step = [1, 2, 5, 10].map(lead => lead * 10 ** Math.floor(Math.log10(wanted))).find(it => it >= wanted);
  const ticks = [0, 1, 2, 3].map(count => (Math.ceil(low / step) + count) * step).filter(it => it <= high);
  return {at: value => 100 * (value - low) / (high - low), ticks: ticks.map(it => [it, String(Number(it.toPrecision(8)))])};
}

// A bar is [x1, x2, y1, y2, tooltip], and a line is [x1, x2, y1, y2]. A null spans the whole plot.
function plot(kind, title, notes, x, y, bars, lines) {
  const across = (value, edge) => value === null ? edge : x.at(value);
  const down = (value, edge) => value === null ? edge : 100 - y.at(value);
  const line = ([x1, x2, y1, y2], more) => svgElement("line", {x1: `${across(x1, 0)}%`, x2: `${across(x2, 100)}%`, y1: `${down(y1, 0)}%`, y2: `${down(y2, 100)}%`, ...more});
  const picture = svgElement("svg", {role: "img", "aria-label": title},
    ...x.ticks.map(([it, text]) => svgElement("g", {class: "x-tick"}, svgElement("text", {x: `${x.at(it)}%`, y: "100%", dy: 14}, text))),
    ...y.ticks.map(([it, text]) => svgElement("g", {class: "y-tick"}, line([null, null, it, it]), svgElement("text", {x: -5, y: `${down(it)}%`}, text))),
    ...bars.map(([x1, x2, y1, y2, tip]) => svgElement("rect", {
      x: `${x.at(x1)}%`, width: `${x.at(x2) - x.at(x1)}%`, y: `${down(y2)}%`, height: `${Math.max(down(y1) - down(y2), 0.8)}%`, fill: VALUES,
    }, svgElement("title", {}, tip))),
    ...lines.map(it => line(it, {color: RANGE, class: "range", "stroke-dasharray": it.includes(null) ? "5 3" : "none"})));
  const frame = element("div", {className: "plot"}, picture);
  frame.style.cssText = `height: 110px; --gutter: ${Math.max(...y.ticks.map(([, text]) => text.length)) + 1}ch`;
  const note = element("p", {className: "muted"}, notes.filter(Boolean).join(", "));
  return element("figure", {className: kind}, element("figcaption", {}, title, note), frame);
}

function histogramPlot({title, counts, low, high, range, note, is_widest}) {
  const width = (high - low) / counts.length || 1;
  const top = Math.log10(Math.max(...counts, 1)) + 0.2;
  const decades = [0, 1, 2, 3].map(it => it * Math.ceil(top / 4)).filter(it => it <= top);
  const y = {at: count => 100 * (Math.log10(count) + 0.3) / (top + 0.3), ticks: decades.map(it => [10 ** it, (10 ** it).toLocaleString("en", {notation: "compact"})])};
  const bars = counts.map((count, bin) => [low + bin * width, low + (bin + 1) * width, 0.5, count]).filter(bar => bar[3] > 0);
  bars.forEach(bar => bar.push(`${brief(bar[0])} to ${brief(bar[1])}: ${bar[3]}`));
  const x = spanning([low, high, bars.map(bar => bar[1]), range]);
  const notes = [note, (is_widest ? "widest " : "") + rangeText(range)];
  return plot("histogram", title, notes, x, y, bars, known([range]).map(end => [end, end, null, null]));
}

function channelPlot({title, low, high, floor, ceiling, range, count, width}) {
  const ends = bar => [bar * width - 0.5, Math.min((bar + 1) * width, count) - 0.5];
  const bars = (low ?? []).map((value, bar) => [...ends(bar), value, high[bar], `${width > 1 ? "channels from" : "channel"} ${bar * width}: ${value} to ${high[bar]}`]);
  const steps = [floor, ceiling].flatMap(own => (own ?? []).map((value, bar) => [...ends(bar), value, value]));
  const complete = marks => marks.filter(mark => !mark.includes(null));
  const lines = [...complete(steps), ...known([range]).map(end => [null, null, end, end])];
  const notes = [`${count} ${count === 1 ? "channel" : "channels"}`, width > 1 && `${width} to a bar`, floor ? "each with its own range" : rangeText(range)];
  return plot("channels", title, notes, spanning([-0.5, count - 0.5], 1), spanning([low, high, floor, ceiling, range]), complete(bars), lines);
}
