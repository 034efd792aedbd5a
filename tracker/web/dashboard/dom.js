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

// Changes only what differs, so that focus, selection, typing and scrolling survive each update.
export function update(parent, children) {
  const wanted = children.flat(Infinity).filter(Boolean);
  const present = [...parent.childNodes];
  wanted.forEach((next, index) => {
    const current = present[index];
    if (!current) parent.append(next);
    else if (current.nodeName !== next.nodeName || current.name !== next.name) current.replaceWith(next);
    else if (current.nodeType === Node.ELEMENT_NODE) adopt(current, next);
    else if (current.data !== next.data) current.data = next.data;
  });
  for (const surplus of present.slice(wanted.length)) surplus.remove();
}

function adopt(current, next) {
  for (const name of current.getAttributeNames())
    if (!next.hasAttribute(name) && name !== "open") current.removeAttribute(name); // which is the user's to change
  for (const { name, value } of next.attributes)
    if (current.getAttribute(name) !== value) setAttribute(current, name, value);
  for (const handler of ["onclick", "onchange", "onsubmit"]) current[handler] = next[handler];
  const value = next.value;
  update(current, [...next.childNodes]);
  if (current.nodeName === "SELECT" && current.value !== value) current.value = value; // its options may have moved
}

function setAttribute(element, name, value) {
  if (name === "style")
    element.style.cssText = value; // the page's security policy bars the attribute
  else element.setAttribute(name, value);
}
