"""Prove what an attention mask does for every input.

Exporters build masks in dozens of ways, and a mask may hold any numbers. So nothing is matched, and nothing is learnt
from trial inputs: `expressions` reads the mask's nodes as a formula, `bounds` evaluates that over intervals, and
`padding` draws the conclusions. Whatever cannot be read is unknown, and nothing is concluded from it.
"""
