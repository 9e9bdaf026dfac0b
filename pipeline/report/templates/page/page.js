// What the page's other scripts share, and what the page does as a whole.

// Children that are strings become text, so a layer's name can never be markup.
function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const loaded = new Promise(resume => addEventListener("load", resume)).then(nextFrame);

async function unpacked(id) {
  const encoded = atob(document.getElementById(id).textContent);
  const bytes = new Uint8Array(encoded.length).map((_, at) => encoded.charCodeAt(at));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

function nextFrame() {
  return new Promise(resume => requestAnimationFrame(() => setTimeout(resume)));
}

function openLinkedStage() {
  const target = document.getElementById(decodeURIComponent(location.hash.slice(1)));
  if (target instanceof HTMLDetailsElement) target.open = true;
}
addEventListener("hashchange", openLinkedStage);

// Paper cannot be clicked, so it gets the findings and the columns' meanings unfolded.
let unfolded = [];
addEventListener("beforeprint", () => {
  unfolded = [...document.querySelectorAll("main > .finding:not([open]), main > .legend:not([open])")];
  unfolded.forEach(each => { each.open = true; });
});
addEventListener("afterprint", () => unfolded.forEach(each => { each.open = false; }));
