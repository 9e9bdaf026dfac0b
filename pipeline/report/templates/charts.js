// Okabe and Ito's colours, each with its own marker, so that no series relies on colour alone.
const COLOURS = ["#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9"];
const MARKERS = ["circle-open", "square-open", "diamond-open", "x-thin-open", "triangle-up-open", "cross-thin-open"];
const CEILING_DB = 80;  // above this is float rounding, which would flatten the rest
const style = getComputedStyle(document.documentElement);

function axis(extra) {
  const line = style.getPropertyValue("--line");
  return {gridcolor: line, zerolinecolor: line, automargin: true, ...extra};
}

function figures(values) {
  return {y: values.map(value => value === null ? null : Math.min(value, CEILING_DB)), customdata: values};
}

function traces(series, position) {
  const common = {
    x: series.layers,
    name: series.name,
    legendgroup: series.name,
    line: {color: COLOURS[position % COLOURS.length], width: 1.5},
    marker: {symbol: MARKERS[position % MARKERS.length], size: 8, line: {width: 1.5}},
    hovertemplate: "%{customdata:.1f} dB",
  };
  return [
    {...common, ...figures(series.total), mode: "lines+markers"},
    {...common, ...figures(series.local), mode: "markers", yaxis: "y2", showlegend: false},
  ];
}

JSON.parse(document.getElementById("charts").textContent).forEach((chart, number) => {
  Plotly.newPlot(`chart-${number}`, chart.series.flatMap(traces), {
    xaxis: axis({type: "category", categoryorder: "array", categoryarray: chart.layers, anchor: "y2", tickangle: -40}),
    yaxis: axis({title: {text: "SQNR so far (dB)"}, domain: [0.54, 1]}),
    yaxis2: axis({title: {text: "own SQNR (dB)"}, domain: [0, 0.46]}),
    legend: {orientation: "h", x: 0, y: 1.02, yanchor: "bottom"},
    hovermode: "x unified",
    hoverlabel: {bgcolor: style.getPropertyValue("--panel")},
    font: {color: style.getPropertyValue("--text"), family: "system-ui, sans-serif", size: 12},
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    margin: {t: 30, r: 10, b: 40, l: 60},
  }, {responsive: true, displayModeBar: false});
});
