from labkit import MoESpec
from labkit.arguments import Router


def make_router(*fields, logit_bias=None, selection_bias=None, table=None, **options):
    return Router(MoESpec(*fields, **options), logit_bias, selection_bias, table)
