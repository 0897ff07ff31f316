"""Values for five CIFAR-10 ResNet-18 models as one ensemble, computed apart from this package in float64."""

FOLDER = "cifar10-resnet18"
SPLITS = ["test", "cifar10.1"]
POOLINGS = ["single", "logit", "prob"]

TOLERANCE = 1e-5
ECE_TOLERANCE = 2e-4  # in float32 an example can cross a bin edge

# For each split: single, logit, prob.
METRICS = {
    "accuracy": [[0.930020, 0.943700, 0.942600], [0.837011, 0.858486, 0.860960]],
    "balanced_accuracy": [[0.930020, 0.943700, 0.942600], [0.839133, 0.860443, 0.862940]],
    "top5_accuracy": [[0.997700, 0.998600, 0.998500], [0.989015, 0.995052, 0.995547]],
    "f1": [[0.930032, 0.943667, 0.942558], [0.838004, 0.859713, 0.862239]],
    "nll": [[0.252190, 0.192148, 0.185497], [0.586244, 0.466223, 0.447785]],
    "brier": [[0.109912, 0.085993, 0.085030], [0.254371, 0.208600, 0.205276]],
    "ece": [[0.020720, 0.011517, 0.013953], [0.076089, 0.042819, 0.022467]],
    "cal_roc_auc": [[0.899398, 0.933064, 0.935049], [0.844789, 0.877060, 0.871430]],
    "cal_pr_auc": [[0.989104, 0.995201, 0.995296], [0.958928, 0.975956, 0.975609]],
    "error_ap": [[0.443433, 0.436018, 0.460230], [0.511289, 0.543111, 0.506427]],
    "aurc": [[0.012756, 0.006195, 0.006164], [0.049697, 0.031824, 0.031845]],
}
VOTE_ACCURACY = [0.942200, 0.861455]

# (loss, estimator, pooling): each variable's value for each split.
DECOMPOSITIONS = {
    ("nll", "plugin", "logit"): {
        "diversity": [0.060042, 0.120021],
        "dependency": [0.066693, 0.138459],
        "bias": [0.192148, 0.466223],
        "variance": [0.060042, 0.120021],
    },
    ("nll", "jackknife", "logit"): {"bias": [0.178251, 0.437190], "variance": [0.073939, 0.149055]},
    ("brier", "plugin", "logit"): {"gap": [0.023920, 0.045771]},
    ("brier", "plugin", "prob"): {
        "gap": [0.024882, 0.049095],
        "bias": [0.085030, 0.205276],
        "variance": [0.024882, 0.049095],
    },
    ("zero_one", "plugin", "vote"): {"bias": [0.057800, 0.138545], "variance": [0.012180, 0.024443]},
}

# Seeds 0 to 3 in the store of five, on the split test, with nll and logit pooling.
FIRST_FOUR = {
    "member_loss": 0.251072,
    "ensemble_loss": 0.194528,
    "gap": 0.056545,
    "bias": 0.192148,
    "variance": 0.060042,
    "residual": -0.001118,
}
