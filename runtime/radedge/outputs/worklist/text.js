// Elements, numbers and searchable text. Text from the data goes through `printable`, and is never parsed as markup.

const byId = (id) => document.getElementById(id);

// Controls, bidi overrides, invisible marks and lone surrogates. Some scripts need the two joiners.
const UNPRINTABLE = /(?![\u200c\u200d])[\p{Cc}\p{Cf}\p{Cs}\p{Zl}\p{Zp}]/gu;

function printable(text) {
  return String(text).replace(UNPRINTABLE, (character) => {
    const code = character.codePointAt(0);
    const byte = code >= 0xdc80 && code <= 0xdcff ? code - 0xdc00 : code; // Python's undecodable bytes.
    return byte < 0x100 ? `\\x${byte.toString(16).padStart(2, "0")}` : `\\u${code.toString(16).padStart(4, "0")}`;
  });
}

/** The same for text that differs only in letter case, accents, their encoding or spacing. */
function folded(text) {
  return printable(text).normalize("NFKD").replace(/[\u0300-\u036f]/g, "").toLowerCase().replace(/\s+/g, " ");
}

function fill(parent, ...children) {
  const kept = children.flat(2).filter(Boolean);
  parent.replaceChildren(...kept.map((child) => (child instanceof Node ? child : printable(child))));
  return parent;
}

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  return fill(made, ...children);
}

function button(className, onClick, ...children) {
  return Object.assign(element("button", className, ...children), { type: "button", onclick: onClick });
}

/** A button that was truly disabled would drop the keyboard's focus. */
const enable = (control, enabled) => control.setAttribute("aria-disabled", !enabled);
const press = (control, pressed) => control.setAttribute("aria-pressed", Boolean(pressed));

const chip = (tone, text) => element("span", `chip ${tone}`, text);
const number = new Intl.NumberFormat("en").format;
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const capital = (text) => text[0].toUpperCase() + text.slice(1);
const joined = (...parts) => parts.filter(Boolean).join(" · ");
const sum = (items, value) => items.reduce((total, item) => total + (value(item) || 0), 0);
const clamp = (value, least, most) => Math.min(Math.max(value, least), most);
const share = (value) => (value > 0.999 ? ">0.999" : value < 0.001 ? "<0.001" : value.toFixed(3));
