"""One model over several processes, each of which runs the same code on its own part.

cuts         where a width can be cut without breaking a scale block
split        the model's own parallel plan as a cut for each layer
collectives  the hooks that make the parts of a layer act as the whole
ranks        this process's place in a mesh, and failing together

`loading.shards` reads the parts.
"""
