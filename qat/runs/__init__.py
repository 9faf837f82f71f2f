"""Whole runs: their settings, folder, costs, order of stages and reports."""
