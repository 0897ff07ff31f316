// Adapt each query before the theme's search worker reads it, so that `--labels` and `ed.select` are found.
{
  const QUERY = 2; // The type of the theme's message.
  const post = Worker.prototype.postMessage;
  const adapted = (query) =>
    query
      .replace(/(^|\s)--(?=[a-z])/g, "$1\u2011\u2011") // hooks.py indexes flags with these hyphens.
      .replace(/\b(?:ed|ensemble_diag)\.(?:plot\.|ensembles\.)?(?=\w)/g, "")
      .replace(/[()=]|\.(?!\d)/g, " ");
  Worker.prototype.postMessage = function (message, ...rest) {
    const isQuery = message?.type === QUERY && typeof message.data === "string";
    return post.call(this, isQuery ? { ...message, data: adapted(message.data) } : message, ...rest);
  };
}
