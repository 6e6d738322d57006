__version__ = "2.0.0+stand.in"
