// @ts-check
// Builds elements, and updates the document to match them. Every name reaches it as a text node.

/**
 * Builds an element. A string among the children becomes a text node, unless it is empty.
 * @param {string} tag @param {string} className @param {(Node | string)[]} children
 */
function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.filter(Boolean));
  return node;
}

/** Sets attributes. @template {Element} E @param {E} node @param {Record<string, string>} attributes */
function having(node, attributes) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

/** Names an element, so that `update` finds it again wherever it stands. @param {string} key @param {Element} node */
function keyed(key, node) {
  return having(node, { "data-key": key });
}

/**
 * Makes the children of `parent` look like `wanted`, and changes only what differs. The nodes that
 * stay keep their selection, focus, scroll position and half-finished click.
 * @param {Element} parent @param {Node[]} wanted
 */
function update(parent, ...wanted) {
  const identify = (/** @type {Node} */ node) => `${node.nodeName} ${node instanceof Element ? node.getAttribute("data-key") : ""}`;
  /** @type {Map<string, ChildNode[]>} */
  const unused = new Map();
  for (const node of parent.childNodes) unused.set(identify(node), [...(unused.get(identify(node)) ?? []), node]);
  const kept = wanted.map((node) => unused.get(identify(node))?.shift());
  for (const node of [...unused.values()].flat()) node.remove();
  let next = parent.firstChild;
  wanted.forEach((model, index) => {
    const node = kept[index];
    if (node && node === next) next = node.nextSibling;
    else parent.insertBefore(node ?? model, next);
    if (node instanceof Text && model instanceof Text) updateText(node, model.data);
    if (node instanceof Element && model instanceof Element) updateElement(node, model);
  });
}

/** @param {Element} node @param {Element} model */
function updateElement(node, model) {
  for (const name of node.getAttributeNames()) if (!model.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of model.attributes) if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  update(node, ...model.childNodes);
}

/** Replaces the part of a text that differs, so that a selection in the rest stays. @param {Text} node @param {string} text */
function updateText(node, text) {
  const old = node.data;
  if (old === text) return;
  let [start, end] = [0, 0];
  while (old[start] === text[start]) start++;
  while (start + end < Math.min(old.length, text.length) && old.at(-1 - end) === text.at(-1 - end)) end++;
  node.replaceData(start, old.length - start - end, text.slice(start, text.length - end));
}
