"""Smaller default networks and shorter runs, for examples whose accuracy is not under test."""

from dataclasses import replace

from sklt.backbones import FastNet, Recipe


def shrink_defaults(monkeypatch, max_epochs=2):
    apply_overrides = Recipe.overridden

    def limit_epochs(recipe, given):
        recipe = apply_overrides(recipe, given)
        return replace(recipe, max_epochs=min(recipe.max_epochs, max_epochs))

    monkeypatch.setattr(Recipe, "overridden", limit_epochs)
    monkeypatch.setattr("sklt._training.calibration.logit_adjustment.N_MOSAICS", 50)
    monkeypatch.setattr(FastNet, "_widths", (16, 16, 32))
