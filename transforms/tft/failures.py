"""Finds the cause among the errors that tensorflow-transform and Beam wrap around it."""

from shardmill.schemas.errors import ShardmillError, UsageError

_WRAPPERS = ("Failed to apply", "Unable to pickle fn")
# What is said of an untracked resource: by TensorFlow when it saves the graph, and by pickle, if
# the resource is a global of the user's file and so travels with a PTransform of theirs.
_UNTRACKED = (
    "'untracked' resource",
    "not reachable from root",
    "Cannot convert a Tensor of dtype resource",
)


def root_cause(error: BaseException, where: str) -> BaseException:
    """The error that says why an analysis failed. `where` is the function's place in the spec.

    It is a `ShardmillError` if the mistake is a known one, whose message then gives the fix.
    """
    while not isinstance(error, ShardmillError):
        if any(words in str(error) for words in _UNTRACKED):
            return UsageError(
                f"{where}: the function uses an untracked resource, which tensorflow-transform "
                "can't save: a model, table or variable that was made outside it or in "
                "`tf.init_scope`. Make it inside the function, as in "
                "`model = tft.make_and_track_object(lambda: tf.saved_model.load(path))`."
            )
        inner = error.__cause__ or error.__context__
        if inner is None or not str(error).startswith(_WRAPPERS):
            break
        error = inner
    return error
