// The pointer and the keyboard on a plot. They read any point, and edit those of an example.

import { clamp } from "./numbers.js";

// In pixels: how near is on a point, and how far a press moves before it is a drag.
const REACH = { mouse: 7, pen: 7, touch: 14 };
const SLOP = 6;
const KEY_STEPS = 40;
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

// `example()` gives the example on show, if any. `edited()` follows each change, and `read(row)` each move.
export function listen(plot, { example, edited, read }) {
  const { host } = plot;
  let press = null;
  let cursor = [0.5, 0.5];
  let carried;

  function point(at, row) {
    plot.showCursor(at);
    read(row);
  }

  function place(row, at) {
    example().place(row ?? example().points.length, plot.valuesAt(at));
    point(at);
    edited();
  }

  function remove(row) {
    example().remove(row);
    read();
    edited();
  }

  function hover(event) {
    const at = plot.positionOf(event);
    const found = at && plot.nearest(at, example() ? REACH.mouse : 2 * REACH.touch);
    point(found?.at, found?.row);
  }

  host.addEventListener("pointerdown", (event) => {
    const at = plot.positionOf(event);
    if (!example()) return hover(event);
    // A second finger is a pinch, and edits nothing.
    press =
      at && event.isPrimary && !event.button
        ? { at, row: plot.nearest(at, REACH[event.pointerType] ?? REACH.mouse)?.row }
        : null;
    if (press) host.setPointerCapture(event.pointerId);
  });
  host.addEventListener("pointermove", (event) => {
    if (!press) return hover(event);
    const at = plot.positionOf(event, true);
    const [across, up] = at.map((value, axis) => Math.abs(value - press.at[axis]));
    // A finger that starts up or down is scrolling the page.
    if (Math.hypot(across, up) > SLOP)
      press.motion ??= event.pointerType === "touch" && up > across ? "scroll" : "drag";
    if (press.motion === "drag" && press.row !== undefined) place(press.row, at);
  });
  host.addEventListener("pointerup", () => {
    if (press && !press.motion) {
      if (press.row === undefined) place(undefined, press.at);
      else remove(press.row);
      point();
    }
    press = null;
  });
  host.addEventListener("pointercancel", () => (press = null));
  host.addEventListener("pointerleave", ({ pointerType }) => pointerType === "touch" || point());

  const cursorPosition = () => plot.size.map((size, axis) => size * cursor[axis]);
  host.addEventListener("focus", () => plot.scene && host.matches(":focus-visible") && point(cursorPosition()));
  host.addEventListener("blur", () => {
    carried = undefined;
    point();
  });
  host.addEventListener("keydown", (event) => {
    const { key } = event;
    if (!plot.scene || event.altKey || event.ctrlKey || event.metaKey) return;
    if (key in ARROWS) cursor = cursor.map((share, axis) => clamp(share + ARROWS[key][axis] / KEY_STEPS, [0, 1]));
    const nearest = plot.nearest(cursorPosition(), Infinity);
    if (key in ARROWS) {
      if (carried === undefined || !example()) point(cursorPosition(), nearest?.row);
      else place(carried, cursorPosition());
    } else if (example() && key === "Enter") {
      place(undefined, cursorPosition());
    } else if (example() && key === " ") {
      carried = carried === undefined ? nearest?.row : undefined;
      if (carried !== undefined) cursor = plot.size.map((size, axis) => nearest.at[axis] / size);
      point(cursorPosition(), nearest?.row);
    } else if (example() && nearest && (key === "Delete" || key === "Backspace")) {
      carried = undefined;
      remove(nearest.row);
    } else {
      return;
    }
    event.preventDefault();
  });
}
