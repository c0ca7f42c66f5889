// Builds elements. Names only ever become text nodes, never markup.

const $ = (selector) => document.querySelector(selector);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== undefined) node.setAttribute(name, value);
  }
  for (const child of children) node.append(child);
  return node;
}

const html = (tag, attributes = {}, children = []) =>
  fill(document.createElement(tag), attributes, children);

// The parser knows the SVG namespace, so the page does not need to hold any address.
const SVG = Object.assign(html("div"), { innerHTML: "<svg></svg>" }).firstChild.namespaceURI;
const svg = (tag, attributes = {}, children = []) =>
  fill(document.createElementNS(SVG, tag), attributes, children);

function button(attributes, children, action) {
  const node = html("button", { type: "button", ...attributes }, children);
  node.addEventListener("click", action);
  return node;
}

/** `entries` are [name, colour] pairs, and may repeat. */
function legend(entries, ...more) {
  const items = [...new Map(entries)].filter(([name]) => name).map(([name, colour]) =>
    html("span", {}, [html("i", { style: `background:${colour}` }), name]));
  return html("div", { class: "legend" }, [...items, ...more]);
}

/** Draws buttons of which one is pressed. `options` are [value, title] pairs. */
function drawSwitch(holder, options, choose) {
  holder.replaceChildren(...options.map(([value, title]) =>
    button({ "data-value": value }, [title], () => choose(value))));
}

function press(holder, value) {
  for (const node of holder.children) node.setAttribute("aria-pressed", node.dataset.value === value);
}

/** Draws the way back to the whole model. `steps` are [name, action] pairs, outermost first. */
function drawPath(holder, steps) {
  const hadFocus = holder.contains(document.activeElement);
  holder.replaceChildren(...steps.map(([name, action], index) =>
    button({ "aria-current": index === steps.length - 1 ? "location" : undefined }, [name], action)));
  if (hadFocus) holder.lastChild.focus({ preventScroll: true });
}

/** Replaces a picture's content. Its buttons share one tab stop, and focus stays in the picture. */
function replacePicture(holder, children, current) {
  const hadFocus = holder.contains(document.activeElement);
  holder.replaceChildren(...children);
  const stop = current ?? holder.querySelector("button");
  if (stop) stop.tabIndex = 0;
  if (hadFocus) stop?.focus({ preventScroll: true });
}

function moveWithArrows(holder) {
  holder.addEventListener("keydown", (event) => {
    const buttons = [...holder.querySelectorAll("button")], at = buttons.indexOf(event.target);
    const next = buttons[{
      ArrowRight: at + 1, ArrowDown: at + 1, ArrowLeft: at - 1, ArrowUp: at - 1, Home: 0, End: buttons.length - 1,
    }[event.key]];
    if (!next || at < 0) return;
    event.preventDefault();
    event.target.tabIndex = -1;
    next.tabIndex = 0;
    next.focus();
  });
}

/** Shows `text`, or what it returns for the event, beside the pointer. */
function withTip(node, text) {
  const tip = $("#tip");
  const move = (event) => {
    tip.textContent = typeof text === "function" ? text(event) : text;
    tip.hidden = false;
    tip.style.left = Math.max(4, Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 4)) + "px";
    tip.style.top = Math.max(4, event.clientY - tip.offsetHeight - 10) + "px";
  };
  node.addEventListener("pointermove", move);
  node.addEventListener("pointerdown", move);
  node.addEventListener("mouseleave", () => { tip.hidden = true; });
  return node;
}

/** Sorts a plain table when a heading is chosen. A third choice restores the first order. */
function makeSortable(table) {
  const body = table.tBodies[0], rows = [...body.rows], headings = [...table.tHead.rows[0].cells];
  headings.forEach((heading, column) => heading.querySelector("button")?.addEventListener("click", () => {
    const order = { ascending: "descending", descending: "none" }[heading.ariaSort] ?? "ascending";
    for (const other of headings) other.ariaSort = other === heading ? order : null;
    const key = ({ cells }) => cells[column].dataset.value ?? cells[column].textContent;
    const isNumber = heading.classList.contains("number"), sign = order === "ascending" ? 1 : -1;
    const compare = (a, b) => (isNumber ? a - b : a.localeCompare(b, "en", { numeric: true }));
    const sorted = rows.toSorted((a, b) => !key(a) - !key(b) || sign * compare(key(a), key(b)));
    body.append(...(order === "none" ? rows : sorted));
  }));
}
