"""Writing graphs briefly, drawing them at random, and their log-density by a plain reading of the request."""

import string

import numpy as np
from scipy import special, stats


def term(*nodes, **fields):
    return {"nodes": list(nodes)} | {name: [each] if type(each) is str else each for name, each in fields.items()}


def node(kind, plates="", over=None, **fields):
    return {"type": kind, "plates": plates.split()} | ({"over": over} if over else {}) | fields


def gaussian(plates="", over=None, mean=(), precision=1.0, **fields):
    """A precision may be a number, or the name of a node."""
    if "log_precision" not in fields:
        kinds = {float: lambda: {"constant": precision}, str: lambda: term(precision), dict: lambda: precision}
        fields["precision"] = kinds[type(precision)]()
    return node("gaussian", plates, over, mean=list(mean), **fields)


def gamma(plates="", concentration=1e-3, rate=1e-3):
    return node("gamma", plates, concentration=concentration, rate=rate)


def delay(of, along="row", **fields):
    return {"type": "delay", "of": of, "along": along} | fields


class RandomGraph:
    """A small graph of whatever may be joined. If `linear`, precisions are known and nothing latent is multiplied."""

    def __init__(self, seed, linear=False, chains=False, nulls=False):
        self.random, self.linear, self.chains = np.random.default_rng(seed), linear, chains
        self.plates = {"row": 6, "column": 2, "dim": 2, "from": 2, "feature": 3, "group": 3, "class": 2, "none": 1}
        self.nodes, self.data = {}, {}
        for _ in range(self.random.integers(1, 3)):
            name = self.gaussian(["row", *self.some(["column"])], self.pick(None, "dim"), 2)
            self.data[name] = self.random.normal(size=self.shape(name))
        for name in self.data if nulls else ():
            if self.nodes[name]["type"] == "gaussian":
                self.data[name][self.random.random(self.shape(name)) < 0.25] = np.nan

    def request(self):
        return {"plates": self.plates, "nodes": self.nodes, "data": self.data}

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def some(self, choices):
        return [each for each in choices if each and self.random.random() < 0.5]

    def shape(self, name):
        return [self.plates[each] for each in axes_of(self.nodes[name])]

    def add(self, kind, plates, over=None, **fields):
        self.nodes[name := f"{kind}{len(self.nodes)}"] = node(kind, " ".join(plates), over, **fields)
        return name

    def input(self, plates):
        self.data[name] = self.random.uniform(0.3, 1.2, self.shape(name := self.add("input", plates)))
        return name

    def index(self, plates):
        name = self.add("categorical", plates, "group")
        self.data[name] = 1.0 * self.random.integers(0, 3, self.shape(name)[:-1])
        return name

    def selector(self, plates):
        name = self.add(
            "categorical", plates, "class", probabilities=term(self.add("dirichlet", [], "class", concentration=2))
        )
        if self.chains and "row" in plates and self.pick(True, False):
            self.nodes[f"{name}_before"] = delay(name, over="from", starts=[0, 4])
            moves = term(self.add("dirichlet", ["from"], "class", concentration=2), select=f"{name}_before")
            self.nodes[name] |= {"first": {"probabilities": self.nodes[name]["probabilities"]}, "probabilities": moves}
        return name

    def latent(self, axes, depth, **options):
        has_over = bool(axes) and axes[-1] != "row" and self.pick(True, False)
        return self.gaussian(axes[: len(axes) - has_over], axes[-1] if has_over else None, depth, **options)

    def gaussian(self, plates, over, depth, may_chain=True):
        name, axes, selectors = self.add("gaussian", plates, over), [*plates, *[over] * bool(over)], []

        def selector():
            selectors[:] = selectors or [self.selector(self.some(plates))]
            return selectors[0]

        def added(is_log):
            own, below = self.some(axes), {"depth": depth - 1, "may_chain": not is_log}
            kinds = ["plain", "inputs", "group", "difference"] + ["product", "mixture"] * (not self.linear)
            kind = self.pick(*kinds) if not {"feature", "group", "class"} & {*axes} else "plain"
            if kind == "inputs" or (kind == "product" and is_log):
                weights = self.latent([*self.some(axes[1:]), "feature"], **below)
                return [term(self.input([*own, "feature"]), weights, sum_over="feature", constant=-0.6)]
            if kind == "product":
                parts = [self.latent([*each, "feature"], **below) for each in (own, self.some(axes))]
                return [term(*parts, sum_over="feature")]
            if kind == "mixture":
                return [term(self.latent(["class", *own], **below), select=selector())]
            if kind == "plain":
                return [term(self.latent(own, **below))]
            effect = self.latent(["group", *self.some(axes[1:])], **below)
            signs = (0.8, -0.8)[: 1 + (kind == "difference")]
            return [term(effect, select=self.index(self.some(plates)), constant=sign) for sign in signs]

        fields = {
            "mean": [each for _ in range(self.random.integers(0, depth + 1) + (depth > 1)) for each in added(False)]
        }
        fields["mean"] += [{"constant": 0.3}] * self.pick(0, 1)
        kind = self.pick("known", "wishart", *["gamma", "log"] * (not self.linear))
        if kind == "log" and depth:
            fields["log_precision"] = added(True)
        elif kind == "wishart" and over:
            wishart = self.add("wishart", self.some(plates), over, dof=7, inverse_scale=4)
            fields["precision"] = term(wishart, self.input(self.some(plates)))
            if self.linear:
                root = self.random.normal(size=self.shape(wishart))
                self.data[wishart] = root @ root.mT + np.eye(root.shape[-1])
        elif kind == "gamma":
            mixes = depth > 1 and self.pick(True, False)
            own = self.add("gamma", [*["class"] * mixes, *self.some(axes)], concentration=5, rate=3)
            fields["precision"] = term(own, constant=1.5, select=[selector()] if mixes else [])
        else:
            fields["precision"] = term(*(self.input(self.some(axes)) for _ in self.some([1])), constant=3.0)
        if self.chains and may_chain and "row" in plates and self.pick(True, False):
            self.nodes[f"{name}_before"] = delay(name, starts=[0, 3], **({"over": "from"} if over == "dim" else {}))
            matrix = self.input(["dim", "from"]) if self.linear and over == "dim" else None
            matrix = matrix or (self.gaussian(["dim"], "from", 0) if over == "dim" else None)
            before = term(f"{name}_before", matrix, sum_over="from") if matrix else term(f"{name}_before", constant=0.7)
            fields |= {"mean": [*fields["mean"], before], "first": {"precision": {"constant": 2.0}}}
        self.nodes[name] |= fields
        return name


def axes_of(own):
    return own["plates"] + [own.get("over")] * (("over" in own) + (own["type"] == "wishart"))


def log_density(request, values):
    """Of the whole graph at `values`, each with an axis of samples in front. A categorical's are one-hot."""
    nodes, plates = request["nodes"], request["plates"]
    letters = dict(zip([*plates, "second"], string.ascii_lowercase, strict=False))

    def labels(axes):
        return "".join(letters["second" if axis in axes[:at] else axis] for at, axis in enumerate(axes))

    def operand(name):
        if (own := nodes[name])["type"] != "delay":
            return values[name], axes_of(own)
        axes = axes_of(nodes[own["of"]])
        return np.roll(values[own["of"]], 1, 1 + axes.index(own["along"])), [*axes[:-1], own.get("over", axes[-1])]

    def value(terms, axes):
        total, ones = 0.0, (np.ones([1] + [plates[axis] for axis in axes]), axes)
        for each in terms:
            arrays, named = zip(ones, *map(operand, each.get("nodes", []) + each.get("select", [])), strict=True)
            total = total + each.get("constant", 1) * np.einsum(
                ",".join("..." + labels(one) for one in named) + "->..." + labels(axes), *arrays
            )
        return total

    def of_entries(own, inputs, x):
        axes = axes_of(own)
        if own["type"] == "categorical":
            return x * np.log(value([inputs["probabilities"]], axes))
        error = x - value(inputs.get("mean", []), axes)
        if "log_precision" in inputs:
            return stats.norm.logpdf(error, scale=np.exp(-0.5 * value(inputs["log_precision"], axes)))
        if all(nodes[each]["type"] != "wishart" for each in inputs["precision"].get("nodes", [])):
            return stats.norm.logpdf(error, scale=value([inputs["precision"]], axes) ** -0.5)
        matrix = value([inputs["precision"]], [*axes, axes[-1]])
        logs = np.linalg.slogdet(matrix / (2 * np.pi))[1][..., None] / x.shape[-1]
        return 0.5 * (logs - error * (matrix @ error[..., None])[..., 0])

    total = 0.0
    for name, own in nodes.items():
        if own["type"] in ("gamma", "wishart", "dirichlet"):
            logs = conjugate_log_density(own["type"], own, values[name])
        elif own["type"] == "gaussian" or "probabilities" in own:
            logs = of_entries(own, own, values[name])
            for chain in (each for each in nodes.values() if each.get("of") == name):
                is_start = np.isin(np.arange(plates[chain["along"]]), chain.get("starts", [0]))
                shape = [-1 if axis == chain["along"] else 1 for axis in axes_of(own)]
                logs = np.where(is_start.reshape(shape), of_entries(own, own["first"], values[name]), logs)
        else:
            continue
        total = total + logs.reshape(len(logs), -1).sum(axis=1)
    return total


def conjugate_log_density(kind, fields, x):
    if kind == "gamma":
        return stats.gamma.logpdf(x, fields["concentration"], scale=1 / np.asarray(fields["rate"]))
    if kind == "dirichlet":
        a = np.broadcast_to(fields["concentration"], x.shape[1:])
        return special.gammaln(a.sum(-1)) + (special.xlogy(a - 1, x) - special.gammaln(a)).sum(-1)
    size, dof, scale = x.shape[-1], np.asarray(fields["dof"], float), fields["inverse_scale"]
    scale = scale * np.eye(size) if np.ndim(scale) == 0 else scale
    logs = (
        (dof - size - 1) * np.linalg.slogdet(x)[1] - (scale * x).sum((-1, -2)) + dof * np.linalg.slogdet(scale / 2)[1]
    )
    return 0.5 * logs - special.multigammaln(dof / 2, size)


def known_values(request):
    """The data, as `log_density` takes it."""
    found = {}
    for name, data in request["data"].items():
        own, data = request["nodes"][name], np.asarray(data, float)[None]
        found[name] = np.eye(request["plates"][own["over"]])[data.astype(int)] if own["type"] == "categorical" else data
    return found


def exact_posterior(request):
    """Of a linear Gaussian graph, by differences of its log-density: −ln evidence, and the means and variances."""
    whole = {
        name: np.array(
            request["data"].get(name, np.full([request["plates"][axis] for axis in axes_of(own)], np.nan)), float
        )
        for name, own in request["nodes"].items()
        if own["type"] == "gaussian"
    }
    flat = np.concatenate([each.ravel() for each in whole.values()])
    unknown, ends = np.isnan(flat), np.cumsum([each.size for each in whole.values()])[:-1]

    def unpacked(rows, seen=flat):
        full = np.tile(seen, (len(rows), 1))
        full[:, unknown] = rows
        return {
            name: part.reshape(-1, *each.shape)
            for (name, each), part in zip(whole.items(), np.split(full, ends, 1), strict=True)
        }

    def cost(rows):
        return -log_density(request, known_values(request) | unpacked(rows))

    eye = np.eye(size := int(unknown.sum()))
    at_zero, at_one = cost(np.zeros((1, size)))[0], cost(eye)
    precision = cost((eye[:, None] + eye).reshape(-1, size)).reshape(size, size) - at_one[:, None] - at_one + at_zero
    covariance = np.linalg.inv(precision)
    mean = -covariance @ (at_one - cost(-eye)) / 2
    least = cost(mean[None])[0] + 0.5 * np.linalg.slogdet(precision / (2 * np.pi))[1]
    moments = unpacked(mean[None]), unpacked(covariance.diagonal()[None], np.zeros(len(flat)))
    return least, {name: (moments[0][name][0], moments[1][name][0]) for name in whole if np.isnan(whole[name]).any()}
