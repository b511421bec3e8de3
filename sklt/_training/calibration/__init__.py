"""Corrections of the logits after training: logit adjustment, temperature and thresholds."""
