// Helpers for the page's other scripts, then the menu, the Copy buttons and printing.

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

// The menu lists the page's sections, and marks the one that is being read.
const sections = [...document.querySelectorAll("h2[id]")];
const menu = sections.map(each => element("a", {href: `#${each.id}`}, each.dataset.menu ?? each.firstChild.textContent.trim()));
document.getElementById("menu").append(...menu);
addEventListener("scroll", () => {
  const current = sections.findLastIndex(each => each.getBoundingClientRect().top < innerHeight / 3);
  menu.forEach((link, at) => link.setAttribute("aria-current", at === current));
  menu[current]?.parentElement.scrollTo(menu[current].offsetLeft - innerWidth / 3, 0);  // on a phone
});

for (const code of document.querySelectorAll("code.pasted")) {
  const button = element("button", {type: "button"}, "Copy");
  const box = element("span", {className: "copyable"});
  code.replaceWith(box);
  box.append(code, button);
  button.onclick = () => {
    getSelection().selectAllChildren(code);
    // navigator.clipboard is missing on a page that is served over plain HTTP.
    if (document.execCommand("copy")) button.textContent = "Copied";
  };
  button.onblur = () => { button.textContent = "Copy"; };
}

// Paper cannot be clicked, so all is unfolded for printing, except the stages' raw tables and the graph.
let printedOpen = [];
addEventListener("beforeprint", () => {
  printedOpen = [...document.querySelectorAll("details:not([open], [data-stage], .module)")];
  printedOpen.forEach(each => { each.open = true; });
});
addEventListener("afterprint", () => printedOpen.forEach(each => { each.open = false; }));
