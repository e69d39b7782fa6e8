"""Upgrades of stored files. Each step is a pure function from what an earlier release stored to today's form.

Hashes and signatures are checked on the stored bytes, before any step is taken. docs/formats.md lists the formats.
"""
