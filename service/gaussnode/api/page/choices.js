// The form in which the user picks columns and options. A field's control follows from its `value`: a list of ticks,
// a tick, a number, or else one of its `options`. `except` names a field whose value this list must leave out.

import { make } from "./dom.js";
import { clamp } from "./numbers.js";

function ticks(field, changed) {
  const boxes = field.options.map((option) =>
    make("input", { type: "checkbox", checked: field.value.includes(option) }),
  );
  const onchange = () => changed(field.options.filter((_, index) => boxes[index].checked));
  const tickAll = (checked) => () => {
    for (const box of boxes) box.checked = checked;
    onchange();
  };
  const button = (name, checked) =>
    make("button", { type: "button", className: "link", onclick: tickAll(checked) }, name);
  const list = make(
    "div",
    { className: "box", onchange },
    ...boxes.map((box, index) => make("label", {}, box, field.options[index].name)),
  );
  return make("fieldset", {}, make("legend", {}, field.label, button("All", true), button("None", false)), list);
}

function control(field, changed) {
  const { label, options, value, min, max } = field;
  if (Array.isArray(value)) return ticks(field, changed);
  if (typeof value === "boolean") {
    const onchange = ({ target }) => changed(target.checked);
    return make("label", {}, make("input", { type: "checkbox", checked: value, onchange }), label);
  }
  const onchange = ({ target }) =>
    changed(
      options
        ? options[target.selectedIndex]
        : (target.value = clamp(Math.round(target.valueAsNumber) || value, [min, max])),
    );
  const input = options
    ? make(
        "select",
        { onchange },
        ...options.map((option) => make("option", { selected: option === value }, option.name)),
      )
    : make("input", { type: "number", value, min, max, onchange });
  return make("label", { className: "field" }, label, Object.assign(input, { ariaLabel: label }));
}

export class Choices {
  #fields;
  #controls = {};

  constructor(fields, changed) {
    this.#fields = fields;
    for (const [key, field] of Object.entries(fields)) {
      field.value ??= field.options[0];
      this.#controls[key] = control(field, (value) => {
        field.value = value;
        this.#hideExceptions();
        changed();
      });
    }
    this.#hideExceptions();
  }

  get controls() {
    return Object.values(this.#controls);
  }

  get values() {
    const valueOf = ({ value, except }) =>
      except ? value.filter((each) => each !== this.#fields[except].value) : value;
    return Object.fromEntries(Object.entries(this.#fields).map(([key, field]) => [key, valueOf(field)]));
  }

  #hideExceptions() {
    for (const [key, { options, except }] of Object.entries(this.#fields)) {
      if (!except) continue;
      const labels = this.#controls[key].querySelectorAll("label");
      labels.forEach((label, index) => (label.hidden = options[index] === this.#fields[except].value));
    }
  }
}
