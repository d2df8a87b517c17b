"""From a table of ragged series with gaps to a plot of forecasts, with intervals that hold."""

import csv
import tempfile
from collections import defaultdict
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure

import nerv_jax as nj

L, HORIZON, folder = nj.layers, 14, Path(tempfile.mkdtemp(prefix="forecasts-"))

# A made-up table of daily sales. Shops open on different days; some cells and rows are lost.
rng = np.random.default_rng(0)
with (folder / "sales.csv").open("w", newline="") as file:
    table = csv.writer(file)
    table.writerow(["shop", "day", "offer", "sales"])
    for shop in range(2000):
        size, mood = rng.uniform(50, 500), 0.0
        for day in range(rng.integers(100), 160):
            offer, mood = int(rng.random() < 0.15), 0.85 * mood + rng.normal(0, 0.05)
            sales = size * np.exp(mood + 0.3 * (day % 7 > 4) + 0.4 * offer)
            if offer or rng.random() > 0.03:
                table.writerow([shop, day, offer, round(sales) if rng.random() > 0.07 else ""])

rows = defaultdict(dict)
with (folder / "sales.csv").open(newline="", encoding="utf-8-sig") as file:
    for row in csv.DictReader(file):
        rows[row["shop"]][int(row["day"])] = float(row["sales"] or "nan"), float(row["offer"])


class Shop:
    """One step a day from its first figure on. The last days are held out."""

    def __init__(self, rows):
        first = min(day for day, (sales, _) in rows.items() if not np.isnan(sales))
        self.days = np.arange(first, max(rows) + 1)
        self.sales, offers = np.array([rows.get(day, (np.nan, 0)) for day in self.days]).T
        self.level = np.nanmean(self.sales[:14])  # a mean of all would give later days away
        self.values = np.log(self.sales[:-HORIZON] / self.level)[:, None]
        # An input cannot have gaps: fill them with the last figure, and mark them.
        is_gap = np.isnan(self.values[:, 0])
        self.filled = self.values[np.maximum.accumulate(np.arange(len(is_gap)) * ~is_gap)]
        # A step reads today's figure, and what is known of tomorrow, which it predicts.
        marks = np.pad(is_gap, (0, HORIZON - 1))
        self.known = np.c_[marks, offers[1:], np.eye(7)[self.days[1:] % 7]]


shops = [Shop(own) for own in rows.values()]
inputs = [np.c_[shop.filled, shop.known[: len(shop.filled)]][:-1] for shop in shops]
data = nj.batch_sequences(inputs, [shop.values[1:] for shop in shops], 16, ignore=np.nan)

network = nj.sequential(gru=L.GRU(10, 32), out=L.Affine(32, 5), loss=L.QuantileLoss())
schedule = nj.optim.EpochSchedule(decay_after=6, decay_divisor=1.6)
trainer = nj.Trainer(network, nj.optim.adam(0.01), schedule=schedule)
model = trainer.model(trainer.fit(trainer.init(jax.random.key(0)), data, epochs=15)[0])

# Each drawn figure goes back into the input's first column, beside the known ones.
known, past = [shop.known for shop in shops], [shop.filled for shop in shops]
paths = nj.generate(model, known, prompts=past, max_length=HORIZON, samples=400)
paths = np.array([shop.level * np.exp(own[..., 0]) for shop, own in zip(shops, paths, strict=True)])
low, median, high = np.quantile(paths, [0.1, 0.5, 0.9], axis=1)  # each [shop, day]

truth = np.array([shop.sales[-HORIZON:] for shop in shops])
is_inside = np.where(np.isnan(truth), np.nan, (low <= truth) & (truth <= high))
weeks = [np.nanmean(week) for week in np.split(is_inside, 2, axis=1)]
print("The 80% intervals hold {:.0%} of the first week and {:.0%} of the second.".format(*weeks))
assert all(0.75 < share < 0.85 for share in weeks)
levels = np.array([[shop.level] for shop in shops])
assert np.nanmean(abs(median - truth)) < 0.5 * np.nanmean(abs(levels - truth))

figure = Figure(figsize=(9, 7), layout="constrained")
for number, axes in enumerate(figure.subplots(3, sharex=True)):
    shop, ahead = shops[number], shops[number].days[-HORIZON:]
    axes.plot(shop.days, shop.sales, ".-", color="0.3", linewidth=0.8, label="sales")
    axes.plot(ahead, median[number], label="forecast")
    axes.fill_between(ahead, low[number], high[number], alpha=0.3, label="80% interval")
    axes.set(ylabel=f"shop {number}", xlim=(100, 160))
axes.set_xlabel("day")
figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3)
figure.savefig(folder / "forecasts.png")
print("The table and the plot are in", folder)
