// Pages are built from elements and text nodes, never from markup, so users' text stays text.

export function h(description, attributes = {}, ...children) {
  const [tag, ...classes] = description.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = value;
    else if (value || value === 0) setAttribute(element, name, value);
  }
  for (const child of children.flat(Infinity)) if (child || child === 0) element.append(child);
  return element;
}

// Makes `children` the parent's content, but changes only what differs, so that focus, selection, typing and scrolling
// survive. An element with a `data-key` is one thing, such as a lease's row, and is never reused for another.
export function update(parent, children) {
  merge(parent, children.flat(Infinity).filter(Boolean));
  for (const element of parent.querySelectorAll("[data-draws-itself]")) element.ondraw(element);
}

const HANDLERS = ["onclick", "onchange", "onsubmit", "onkeydown", "onfocus", "ondraw"];
const KEPT_ATTRIBUTES = ["open", "data-stacked"]; // which depend on the reader, and not on the data

const identity = (node) => `${node.nodeName} ${node.dataset?.key || node.name || node.classList?.[0]}`;

function merge(parent, wanted) {
  const unused = Map.groupBy([...parent.childNodes].reverse(), identity);
  const nodes = wanted.map((next) => {
    const current = unused.get(identity(next))?.pop();
    if (current?.nodeType === Node.ELEMENT_NODE) adopt(current, next);
    else if (current) changeText(current, next.data);
    return current ?? next;
  });
  for (const node of [...unused.values()].flat()) node.remove();
  arrange(parent, nodes);
}

// An element that is moved loses the focus, so the others are moved around the one that has it.
function arrange(parent, nodes) {
  const present = nodes.filter((node) => node.parentNode === parent);
  const fixed = nodes.indexOf(present.find((node) => node.contains(document.activeElement)) ?? present[0]);
  if (fixed < 0) {
    for (const node of nodes) parent.append(node);
    return;
  }
  for (let index = fixed - 1; index >= 0; index--)
    if (nodes[index].nextSibling !== nodes[index + 1]) nodes[index + 1].before(nodes[index]);
  for (let index = fixed + 1; index < nodes.length; index++)
    if (nodes[index].previousSibling !== nodes[index - 1]) nodes[index - 1].after(nodes[index]);
}

function adopt(current, next) {
  for (const name of current.getAttributeNames())
    if (!next.hasAttribute(name) && !KEPT_ATTRIBUTES.includes(name)) current.removeAttribute(name);
  for (const { name, value } of next.attributes)
    if (current.getAttribute(name) !== value) setAttribute(current, name, value);
  for (const handler of HANDLERS) current[handler] = next[handler];
  const value = next.value;
  if (!next.hasAttribute("data-draws-itself")) merge(current, [...next.childNodes]);
  if (current.nodeName === "SELECT" && current.value !== value) current.value = value; // its options may have moved
}

// Keeps what the two texts begin with, and so a selection in a growing log.
function changeText(node, text) {
  const old = node.data;
  if (old === text) return;
  let same = 0;
  while (same < old.length && old[same] === text[same]) same++;
  node.replaceData(same, old.length - same, text.slice(same));
}

function setAttribute(element, name, value) {
  if (name === "style")
    element.style.cssText = value; // the page's security policy bars the attribute
  else element.setAttribute(name, value);
}
