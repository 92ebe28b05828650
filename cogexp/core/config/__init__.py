"""The typed config: one dataclass for each group in conf/."""
