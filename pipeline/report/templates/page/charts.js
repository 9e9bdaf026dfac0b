// Draws the charts. Text and grid lines take their colours from the style sheet.

async function draw(frame, data, layout) {
  await loaded;
  if (typeof Plotly === "undefined") {
    frame.className = "muted";
    frame.textContent = "The chart library is missing. A job's page needs plotly.min.js in the folder above it.";
    return;
  }
  const axes = Object.keys(layout).filter(key => /^[xy]axis/.test(key));
  await Plotly.newPlot(frame, data, {
    font: {family: "system-ui, sans-serif", size: 12},
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    margin: {t: 8, r: 16, b: 36, l: 48},
    legend: {orientation: "h", x: 0, y: 1, yanchor: "bottom"},
    hoverlabel: {namelength: -1},
    ...layout,
    ...Object.fromEntries(axes.map(key => [key, {automargin: true, ticklabelstandoff: 4, ...layout[key]}])),
  }, {responsive: true, displayModeBar: false});
  letScale(frame);
  frame.on("plotly_afterplot", () => letScale(frame));
  frame.on("plotly_click", ({points}) => points[0].id && revealLayer(points[0].id));
}

// A printed page is narrower than the window, and the charts are not drawn again for it.
function letScale(frame) {
  for (const picture of frame.querySelectorAll(".main-svg")) {
    const [width, height] = ["width", "height"].map(name => picture.getAttribute(name));
    picture.setAttribute("viewBox", `0 0 ${width} ${height}`);
    frame.style.setProperty("--ratio", width / height);
  }
}

// One at a time, so that the top of the page can be read at once.
(async () => {
  const specs = await unpacked("chart-specs");
  const frames = document.querySelectorAll(".charts .chart");
  for (const [position, {data, layout}] of specs.entries()) {
    await nextFrame();
    await draw(frames[position], data, layout);
  }
  document.body.dataset.charts = "drawn";
})();
