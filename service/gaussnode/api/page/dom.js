export const element = (id) => document.getElementById(id);

// Children that are strings stay text, whatever they hold.
export function make(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}
