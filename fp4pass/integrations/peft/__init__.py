"""LoRA on packed linears, with PEFT's own layers.

wrappers    changes a few methods of PEFT's, once it is imported and a packed layer exists
injection   adds an adapter to a model that has packed layers
stand_ins   the plain modules that PEFT sees meanwhile
refusals    what an adapter cannot do on a packed layer
adapted     which layers can be packed in a model that has adapters already
"""
