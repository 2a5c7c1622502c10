"""The model layer: formulas, names, inference and plots. It fits nothing by itself."""
