// An SVG plot of points that can be added, moved and removed by pointer or keyboard. y runs upward.

export const WIDTH = 100;
export const HEIGHT = 64;
const REACH = 2.5;
const STEPS = { ArrowLeft: [-2, 0], ArrowRight: [2, 0], ArrowUp: [0, 2], ArrowDown: [0, -2] };

export function shape(name, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  return element;
}

export const circle = ([cx, cy], r, kind) => shape("circle", { cx, cy, r, class: kind });
export const line = (points) => shape("polyline", { points: points.join(" "), class: "line" });
export const area = (points, kind = "band") => shape("polygon", { points: points.join(" "), class: kind });

const within = (value, most) => Math.round(100 * Math.min(Math.max(value, 0), most)) / 100;
export const inside = ([x, y]) => [within(x, WIDTH), within(y, HEIGHT)];

export class Plot {
  points = [];
  #held = null;
  #cursor = [WIDTH / 2, HEIGHT / 2];
  #fitted = shape("g", {});
  #marks = shape("g", {});
  #frame = shape("g", { transform: `translate(0 ${HEIGHT}) scale(1 -1)` });

  constructor(svg, changed) {
    this.changed = changed;
    svg.setAttribute("viewBox", `0 0 ${WIDTH} ${HEIGHT}`);
    this.#frame.append(this.#fitted, this.#marks);
    svg.append(this.#frame);
    svg.addEventListener("pointerdown", (event) => {
      svg.setPointerCapture(event.pointerId);
      const at = this.#position(event);
      this.#held = this.#nearest(at, REACH) ?? this.#add(at);
    });
    svg.addEventListener("pointermove", (event) => event.buttons && this.#move(this.#position(event)));
    for (const end of ["pointerup", "pointercancel", "blur"]) svg.addEventListener(end, () => (this.#held = null));
    svg.addEventListener("keydown", (event) => this.#press(event.key) && event.preventDefault());
  }

  setPoints(points) {
    this.points = points;
    this.#held = null;
    this.#edited();
  }

  showFit(shapes) {
    this.#fitted.replaceChildren(...shapes);
  }

  #position({ clientX, clientY }) {
    const { x, y } = new DOMPoint(clientX, clientY).matrixTransform(this.#frame.getScreenCTM().inverse());
    return inside([x, y]);
  }

  #nearest([x, y], reach = Infinity) {
    const distance = (point) => Math.hypot(point[0] - x, point[1] - y);
    return this.points.filter((point) => distance(point) < reach).sort((a, b) => distance(a) - distance(b))[0];
  }

  #add(at) {
    this.points.push([...at]);
    this.#edited();
    return this.points.at(-1);
  }

  #move(to) {
    this.#cursor = to;
    if (!this.#held) return this.#draw();
    this.#held.splice(0, 2, ...to);
    this.#edited();
  }

  #press(key) {
    const nearest = this.#nearest(this.#cursor);
    if (key in STEPS) {
      this.#move(inside(this.#cursor.map((value, axis) => value + STEPS[key][axis])));
    } else if (key === "Enter") {
      this.#add(this.#cursor);
    } else if (key === " ") {
      this.#held = this.#held ? null : nearest;
      this.#move([...(this.#held ?? this.#cursor)]);
    } else if ((key === "Delete" || key === "Backspace") && nearest) {
      this.points.splice(this.points.indexOf(nearest), 1);
      this.#held = null;
      this.#edited();
    } else {
      return false;
    }
    return true;
  }

  #edited() {
    this.#draw();
    this.changed();
  }

  #draw() {
    this.#marks.replaceChildren(...this.points.map((point) => circle(point, 0.5, "point")), circle(this.#cursor, 1.6, "cursor"));
  }
}
