// DOM utilities. Strings are inserted only as text nodes, so untrusted text is never parsed as markup.

export function createElement(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) node.setAttribute(name, value === true ? "" : value);
  }
  for (const child of children.flat(Infinity)) if (child != null && child !== false) node.append(child);
  return node;
}

export const getElement = (id) => document.getElementById(id);

// Escapes control, zero-width and bidirectional characters, so that an approval shows the actual arguments.
export const escapeControls = (text) =>
  text.replace(
    /[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u200b\u200e\u200f\u202a-\u202e\u2060-\u2069\ufeff\u{e0000}-\u{e007f}]/gu,
    (character) => `\\u{${character.codePointAt(0).toString(16)}}`,
  );

export const toText = (value, indent) => (typeof value === "string" ? value : JSON.stringify(value, null, indent));

export const truncate = (text, maxLength) => (text.length > maxLength ? `${text.slice(0, maxLength)}…` : text);

export const formatArguments = (args) =>
  escapeControls(truncate(Object.entries(args).map(([name, value]) => `${name}: ${truncate(toText(value), 60)}`).join(", "), 160));

// During IME composition, as for Chinese, Enter selects a candidate and must not submit.
export const isSubmitKey = (event) => event.key === "Enter" && !event.shiftKey && !event.isComposing && event.keyCode !== 229;
