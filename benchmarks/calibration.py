"""Do the statistics hold? Simulations in which the truth is known.

    python -m benchmarks.calibration [activations|rows|roles|links|scans|damage]...

Activations: rows come in groups as long as Dyck sentences, and half of each row's variance is
shared with its group. The truth is the score on two million independent rows. A measure on rows
depends on how many it is given, so its truth is its mean over the trials.

Roles: a small Transformer and a disturbed copy of it, on random sequences.

Links: each model is a point in one space for its insides and in another for its behaviour, so pairs
that share a model are dependent. Or each model adds its own amount to all its pairs.

Damage: each input has a KL divergence from a heavy-tailed distribution. Or texts are drawn, with
replacement, from 2,000 whose tokens were scored by SmolLM2-135M and its copy in 4 bits.
"""

import copy
import re
import sys
from pydoc_data.topics import topics

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist
from scipy.stats import spearmanr

import twinlens as tl
from twinlens.lab.tasks.dyck.splits import Language
from twinlens.lens.measures.registry import REGISTRY

FEATURES, TRIALS, COSTLY_TRIALS, TESTS = 8, 300, 200, 1000
LENGTHS = Language(20, 10, 20, 512, seed=0).fresh("train", 50_000).row_counts
SPECTRUM = np.linspace(1.5, 0.5, FEATURES)
CASES = {  # the groups' sizes, and the correlation of the layers
    "0.9": (lambda rng: rng.choice(LENGTHS, 40 * FEATURES), 0.9),
    "0.6": (lambda rng: rng.choice(LENGTHS, 40 * FEATURES), 0.6),
    "0": (lambda rng: rng.choice(LENGTHS, 40 * FEATURES), 0.0),
    "0.9999": (lambda rng: np.ones(40 * FEATURES, int), 0.9999),
    "few groups": (lambda rng: rng.choice(LENGTHS, 3 * FEATURES), 0.6),
    "one huge group": (lambda rng: np.array([3000] + [5] * 40 * FEATURES), 0.6),
}


def subjects(rng, groups, likeness):
    """Two layers whose like-numbered features have this correlation, and labels for them."""
    own, shared = (rng.standard_normal((3, n, FEATURES)) for n in (len(groups), groups.max() + 1))
    x, noise, doubt = (own + shared[:, groups]) * SPECTRUM / np.sqrt(2)
    x, y = 1 + x, 0.8 + likeness * x + np.sqrt(1 - likeness**2) * noise
    return {"x": {"h": x, "logits": x}, "y": {"h": y, "logits": y}}, (x + doubt).argmax(axis=1)


def scored(rng, groups, likeness, names, **options):
    given, labels = subjects(rng, groups, likeness)
    table = tl.compare(given, names, labels=labels, groups=groups, **options).table
    table = table.drop_duplicates("measure").set_index("measure")
    scale = table["rows"] ** np.array([REGISTRY[name].grows for name in table.index])
    return table.assign(**{end: table[end] / scale for end in ("value", "low", "high")})


def tally(tables, truth):
    """Of the intervals that were given, how many cover; and how many trials were given one."""
    trials = pd.concat(tables)
    target = trials.index.map(truth)
    covers = ((trials["low"] <= target) & (target <= trials["high"])).where(trials["low"].notna())
    found = pd.DataFrame({"covers": covers.astype(float), "given": trials["low"].notna()})
    means = found.groupby(level=0, sort=False).mean()
    return means.apply(
        lambda row: f"{row['covers']:.0%} ({row['given']:.0%})" if row["given"] else "none", axis=1
    )


def show(title, columns):
    print(f"\n{title}: coverage of 95% intervals (and the share of trials that get one)")
    print(pd.DataFrame(columns).to_string(), flush=True)


def activations(kinds=("kernels", "moments", "outputs"), trials=TRIALS, **options):
    rng, columns = np.random.default_rng(0), {}
    names = [name for name, each in REGISTRY.items() if each.needs in kinds]
    for case, (sizes, likeness) in CASES.items():
        groups = (np.repeat(np.arange(len(own)), own) for own in map(sizes, [rng] * trials))
        tables = [scored(rng, own, likeness, names, **options) for own in groups]
        if options:
            truth = pd.concat(tables)["value"].groupby(level=0).mean()
        else:
            truth = scored(rng, np.arange(2_000_000), likeness, names, intervals=False)["value"]
        columns[case] = tally(tables, truth)
    show(f"On {' and '.join(kinds)}, {trials} trials", columns)


def rows():
    activations(("rows",), COSTLY_TRIALS // 2, intervals="all", sample=120)


def roles():
    import torch
    from torch import nn

    torch.manual_seed(0)
    block = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    first, columns = nn.Sequential(nn.Linear(4, 4), block, nn.Linear(4, 3)), {}
    names = [name for name, each in REGISTRY.items() if each.kind.runs_models]

    def table(second, examples, **options):
        chosen = [f"{name}:examples={examples}" for name in names]
        inputs, fit = 2 * torch.randn(2, examples, 5, 4)
        found = tl.compare(
            {"a": first, "b": second}, chosen, inputs=inputs, fit_inputs=fit, layers="0", **options
        )
        return found.table.drop_duplicates("measure").set_index("measure")

    for case, size in {"far": 0.3, "near": 0.01}.items():
        second = copy.deepcopy(first).requires_grad_(False)
        for weights in second.parameters():
            weights += size * torch.randn_like(weights)
        tables = [table(second, 200, seed=seed) for seed in range(COSTLY_TRIALS)]
        columns[case] = tally(tables, table(second, 50_000, intervals=False)["value"])
    show(f"Of role, {COSTLY_TRIALS} trials", columns)


def population(rng, models, kind, likeness):
    first, other = rng.standard_normal((2, models, 3))
    sides = (first, likeness * first + np.sqrt(1 - likeness**2) * other)
    if kind == "points":
        return [-cdist(each, each) for each in sides]
    noise = 0.3 * np.triu(rng.standard_normal((2, models, models)), 1)
    return [each[:, :1] + each[:, 0] + own + own.T for each, own in zip(sides, noise, strict=True)]


def links():
    rng, columns = np.random.default_rng(0), {}
    for kind, likeness in [("points", 0), ("points", 0.8), ("amounts", 0), ("amounts", 0.8)]:
        pairs = np.triu_indices(2000, 1)
        whole = spearmanr(
            *(each[pairs] for each in population(rng, 2000, kind, likeness))
        ).statistic
        counts = (4, 5, 6, 8, 10, 15, 25)
        tables = [
            pd.DataFrame(
                [tl.link(*population(rng, n, kind, likeness), seed=seed) for n in counts], counts
            )
            for seed in range(TESTS // 2)
        ]
        columns[f"{kind} {likeness}"] = tally(tables, dict.fromkeys(counts, whole))
    show(f"The link by number of models, {TESTS // 2} trials", columns)

    width = np.repeat([0, 1], 5)
    for title, hold in (("unrelated", None), ("both driven by width, which is held", width)):
        points = rng.standard_normal((TESTS, 2, 10, 3)) + (
            0 if hold is None else 2 * width[:, None]
        )
        found = [tl.link(*(-cdist(x, x) for x in both), hold=hold).p_value for both in points]
        print(f"False links among 10 models, {title}: {np.mean(np.less_equal(found, 0.05)):.1%}")


def scan(rng, seed, *, planted):
    """Four layers against four, of several widths, on 60 groups as long as Dyck sentences."""
    groups = np.repeat(np.arange(60), np.minimum(rng.choice(LENGTHS, 60), 40))

    def layer(width):
        return rng.standard_normal((60, width))[groups] + rng.standard_normal((len(groups), width))

    a, b = ({str(width): layer(width) for width in (2, 4, 8, 16)} for _ in "ab")
    if planted:
        b["8"][:, :4] += a["4"]
    options = {"groups": groups, "seed": seed, "intervals": False, "floors": False}
    table = tl.compare({"a": a, "b": b}, "cka", permutations=199, **options).table
    return table.set_index(["component_a", "component_b"])["p_adjusted"]


def scans():
    rng = np.random.default_rng(0)
    alarms = np.mean([scan(rng, seed, planted=False).min() < 0.05 for seed in range(TESTS)])
    found = np.mean([scan(rng, seed, planted=True)["4", "8"] < 0.05 for seed in range(100)])
    print(f"\nIn {TESTS} unrelated scans, the best p_adjusted is under 0.05 in {alarms:.1%}.")
    print(f"A planted pair is found in {found:.0%} of 100.")


def real_divergences():
    """For each text, those of its predictions after the first. Weights are rounded as in Q4_0."""
    import torch
    import transformers

    name = "HuggingFaceTB/SmolLM2-135M"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    rounded = copy.deepcopy(model.requires_grad_(False))
    for weights in rounded.model.layers.parameters():
        if weights.ndim == 2:
            blocks = weights.view(-1, 32)
            step = blocks.gather(1, blocks.abs().argmax(1, keepdim=True)) / -8
            blocks.copy_((blocks / step).round().clamp(-8, 7) * step)
    sentences = re.split(r"(?<=[.:]) ", " ".join(" ".join(topics.values()).split()))
    texts = np.random.default_rng(0).permutation(sorted(set(sentences)))[:2100].tolist()
    tokens = transformers.AutoTokenizer.from_pretrained(name)(texts)["input_ids"]
    by_length, found = {}, []
    for ids in [ids[:24] for ids in tokens if len(ids) > 1][:2000]:
        by_length.setdefault(len(ids), []).append(ids)
    for alike in by_length.values():
        for batch in torch.tensor(alike).split(32):
            p, q = (each(batch).logits[:, 1:].log_softmax(-1) for each in (model, rounded))
            found += list((p.exp() * (p - q)).sum(-1).clamp(min=0).double().numpy())
    return found


def damage_sources():
    """By name, the true mean, and a function that draws so many inputs' divergences and groups."""
    sources = {}
    for sigma in (0.5, 1, 1.5):
        sources[f"lognormal {sigma}"] = (
            0.01 * np.exp(sigma**2 / 2),
            lambda rng, n, sigma=sigma: (0.01 * rng.lognormal(0, sigma, n), None),
        )
    for alpha in (1.5, 2, 3):
        sources[f"Pareto {alpha}"] = (
            0.01 * alpha / (alpha - 1),
            lambda rng, n, alpha=alpha: (0.01 * (1 + rng.pareto(alpha, n)), None),
        )
    texts = real_divergences()

    def resampled(rng, n):
        """Jittered, or a text that is drawn twice would be taken for a repeat."""
        drawn = [texts[number] for number in rng.integers(len(texts), size=n)]
        values = np.concatenate(drawn)
        groups = np.repeat(np.arange(n), [len(each) for each in drawn])
        return values * rng.uniform(0.9999, 1.0001, len(values)), groups

    return sources | {"4-bit model": (np.concatenate(texts).mean(), resampled)}


def damage():
    rng, rows = np.random.default_rng(0), {}
    for name, (mean, draw) in damage_sources().items():
        for inputs in (8, 20, 80, 400):
            trials = []
            for _ in range(TESTS):
                values, groups = draw(rng, inputs)
                gaps = values + np.log1p(np.sqrt(-np.expm1(-2 * values)))  # KL is log cosh gap
                pair = [{"logits": np.stack([x, -x], 1)} for x in (0 * gaps, gaps)]
                limits = [f"kl_divergence<={times * mean}" for times in (0.9, 3)]
                result = tl.check(*pair, groups=groups, require=limits)
                low, high = result.table.loc[0, ["low", "high"]]
                covers = np.nan if np.isnan(low) else low <= mean <= high
                trials.append([*(result.requirements["outcome"] == "holds"), covers])
            columns = ["0.9 × mean holds", "3 × mean holds", "covers"]
            rows[name, inputs] = pd.DataFrame(trials, columns=columns, dtype=float).mean()
    print(f"\nHeavy-tailed damage, in per cent of {TESTS} trials, by number of inputs")
    print((100 * pd.DataFrame(rows).T).round(1).to_string(), flush=True)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["activations", "rows", "roles", "links", "scans", "damage"]:
        globals()[part]()
