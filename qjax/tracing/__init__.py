"""Jaxprs as flat programs that can be analysed, compared and evaluated in parts."""
