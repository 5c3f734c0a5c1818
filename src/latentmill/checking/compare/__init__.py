"""`latentmill compare`: whether a version equals what a script gives, and if not, which job keys would."""
