"""SegFix (Yuan et al., 2020): replace labels near boundaries with interior labels."""
