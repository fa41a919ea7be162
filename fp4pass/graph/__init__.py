"""The FX toolkit under recognition and fusion. It reads Dynamo's graphs and export's alike.

nodes        one node: its op, its arguments and its traced value
signatures   a call's arguments, however they were spelled
effects      what a call writes to and aliases
flow         the whole graph: order, aliases, writes, and where values come from
inputs       the real tensors behind the graph's inputs, and guards on them
build        adding nodes
rewrite      replacing nodes, and removing what that leaves unused
text         a graph as short, stable text
"""
