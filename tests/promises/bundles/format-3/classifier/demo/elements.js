// Children that are strings become text nodes, so a label or an input is never read as HTML.
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

const addresses = new WeakMap();

export function addressOf(file) {
  if (!addresses.has(file)) addresses.set(file, URL.createObjectURL(file));
  return addresses.get(file);
}

export const picture = (file) => element("img", { src: addressOf(file), alt: file.name });
