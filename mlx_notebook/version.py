"""The release. Kept results are reused only by the release that computed them."""

__version__ = "0.3.0"
