"""The stages that win back what rounding loses, before and besides end-to-end training."""
