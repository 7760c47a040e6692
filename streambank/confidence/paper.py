"""The figures that the paper's text gives, to set beside a study's own."""

# For Gemma 3 27B. For Qwen 2.5 7B it gives only the order.
LAYERS = {
    "steering": {"PANL": "21 to 25", "CC": "30 to 35"},
    "patching": {"PANL": "25", "CC": "rises after 30"},
    "ablation": {"PANL": "25", "CC": "rises after 30"},
    "swap": {"PANL": "26", "CC": "later than PANL"},
}
ORDER = {"PANL": "before CC", "PANL+1": "no effect", "CC": "after PANL"}
WINDOWS = {
    "CC→PANL": "30 to 36, about 21%",
    "CC→Q+A": "about 10%",
    "CC→PANL+1": "about 10%",
    "PANL→A": "22 to 28, about 20%",
    "PANL→last A": "22 to 28, about 20%",
}
# The share of trials whose class changes, on the class prompt.
KNOCKOUTS = {
    **dict.fromkeys(["CC→Q", "CC→A", "CC→Q+A", "CC→PANL", "CC→PANL+1"], "about 10%"),
    "all→PANL": "20%",
    "all→last A": "50%",
    "all but PANL→last A": "20%",
    "all→A": "70%",
    "all but PANL→A": "40%",
}
# ECE and AUROC, by format and phase. The minimal prompt has no phase 0 of its own.
CALIBRATION = {
    ("class", 0): "Gemma 0.12, 0.71; Qwen 0.06, 0.65",
    ("numeric", 0): "Gemma 0.16, 0.73",
    ("minimal", 1): "Gemma 0.17, 0.68",
}
CORRELATIONS = {("logprob", "phase 0"): 0.23, ("logprob", "phase 1"): 0.29, ("phase 0", "phase 1"): 0.63}
