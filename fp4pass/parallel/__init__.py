"""One model over several processes, each of which runs the same code on its own part.

cuts         where a width can be cut without breaking a scale block
collectives  the hooks that make the parts of a layer act as the whole
ranks        this process's place in a mesh, and failing together

`loading.split` decides the cuts for a transformers model, and `loading.shards` reads the parts.
"""
