"""The label and the one-line explanation of each metric on the report page."""

from edge_derain.runtime.checks.verdicts import METRIC_FORMATS, MetricFormat
from edge_derain.runtime.inference.bundle import IMAGE, VIDEO

VERDICT_QUESTIONS = {
    "drift": "Close to float?",
    "removal": "Rain removed?",
    "calibration": "Sigma accurate?",
    "preservation": "Scene intact?",
    "regression": "As good as baseline?",
}

CHANGE_FORMATS = {
    "size_mb": MetricFormat("size in MB", ".2f"),
    "pooled_psnr_y": MetricFormat("pooled PSNR on Y in dB", ".2f"),
    **METRIC_FORMATS,
}

CALIBRATION_ROWS = {
    **{name: METRIC_FORMATS[name] for name in ("miscalibration_area", "coverage_90")},
    "interval_coverage_90": MetricFormat("held by interval(0.9)", ".1%"),
    "half_width_90": MetricFormat("mean interval(0.9), levels", ".2f"),
    "ence": METRIC_FORMATS["ence"],
    "confident_errors": METRIC_FORMATS["confident_errors"],
    "nll": MetricFormat("NLL, nats", ".3f"),
    "ause": MetricFormat("AUSE", ".3f"),
    "rank_correlation": MetricFormat("rank correlation", ".2f"),
    "rmse": MetricFormat("RMSE, levels", ".2f"),
}

_PRESERVATION_EXPLANATIONS = {
    "mean_contrast": "The mean over the worst group of objects, such as walking figures.",
    "figure_contrast": "The worst small figure that stands, walks or appears. 0 means erased.",
    "lamp_contrast": "The worst lamp. 0 means erased.",
    "marking_contrast": "The worst lane marking. 0 means erased.",
    "vehicle_contrast": "The worst fast vehicle at a low frame rate. 0 means erased.",
    "dry_psnr": "How little the network changes a scene without rain. Higher is better.",
    "damaged_pixels": "Pixels of a scene without rain that change by over 20 levels.",
}

EXPLANATIONS = {
    **{
        f"{kind}_{name}": text
        for kind in (IMAGE, VIDEO)
        for name, text in _PRESERVATION_EXPLANATIONS.items()
    },
    "standalone_window": "The largest local difference from the runner's image, in levels.",
    "standalone_sigma_ratio": "Above 1, the standalone model has a larger sigma than the runner.",
    "standalone_sigma_error": "How far the standalone model's sigma is from the runner's.",
    "baseline_psnr_change": "Below 0, the new image is further from the clean one.",
    "baseline_removal_change": "Below 0, the new artifact leaves more of the rain.",
    "baseline_area_change": "Above 0, the new intervals are less well calibrated.",
    "baseline_contrast_change": "Below 0, the worst group of objects retains less contrast.",
    "reference_image": "How far the device's image is from the one at export, in grey levels.",
    "reference_codes": "How far the device's uncertainty codes are from those at export.",
    "reference_coverage_shift": "How much the coverage changed on the device. The ideal is 0.",
    "reference_sigma_ratio": "Above 1, the device expects larger errors than export did.",
    "reference_width_ratio": "Above 1, the device's intervals are wider than those at export.",
    "psnr_loss": "The image quality that conversion cost, over all pixels together.",
    "coverage_shift": "How much conversion changed the coverage. The ideal is 0.",
    "area_increase": "Above 0, conversion made the intervals less well calibrated.",
    "sigma_ratio": "Above 1, the artifact expects larger errors than the float model does.",
    "ause_ratio": "Above 1, its sigma finds the errors less well than the float model's does.",
    "psnr_gain": "How much nearer to the clean image the result is than the rainy input.",
    "rain_removed": "Where the input is over 10 levels off, the fraction of that error removed.",
    "miscalibration_area": "The mean gap between nominal and observed coverage. The ideal is 0.",
    "coverage_90": "How often the clean value is in the central 90%. The ideal is 90%.",
    "rain_coverage_90": "The same, on the pixels that the model changed by over 10 levels.",
    "ence": "The relative difference between sigma and the actual RMSE. The ideal is 0.",
    "rank_correlation": "Whether sigma is larger where the error is. 0 is no better than chance.",
    "interval_coverage_90": "The fraction of clean values within it, which should be at least 90%.",
    "half_width_90": "The mean half-width of the 90% interval. Narrower is more informative.",
    "confident_errors": "Of the values over 20 levels wrong, the fraction with a sigma under 3.",
    "nll": "The negative log-likelihood of the clean values. Lower is better.",
    "ause": "How much worse sigma finds the errors than a perfect ranking. The ideal is 0.",
    "rmse": "The root mean square error of the image.",
}
