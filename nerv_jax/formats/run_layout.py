"""The names of what a run folder holds."""

MARKER = "run.json"
LOCK = ".lock"
CONFIG = "config.toml"
TUNING = "tuning.json"
METRICS = "metrics.jsonl"
CURVES = "curves.png"
TENSORBOARD = "tensorboard"
CACHE = "cache"
BEST = "checkpoints/best"
LAST = "checkpoints/last"
# In the last checkpoint, what is not a parameter has an id that begins with this.
STATE_PREFIX = "<state>/"
