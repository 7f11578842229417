"""The package's version, which setup.py and every manifest take from here.

It must rise with any change to stored results: workers are checked against it, and it decides
whether a dataset is up to date.
"""

VERSION = "0.3.0"
