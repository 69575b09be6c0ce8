// By default a module's id is a hash of its absolute path, so the build would differ from one checkout to the next.
module.exports = { optimization: { moduleIds: "natural", chunkIds: "natural" } };
