// Builds the page's links and calls the operator's API. All URLs are relative, so the page also
// works behind a proxy that adds a path prefix.

export function link({ namespace, name }, request) {
  const query = new URLSearchParams({ ...(namespace && { namespace }), name });
  if (request) query.set("request", request);
  return `#/?${query}`;
}

export function currentRoute() {
  const query = new URLSearchParams(location.hash.replace(/^#\/?/, ""));
  return {
    namespace: query.get("namespace") ?? "",
    name: query.get("name"),
    request: query.get("request"),
  };
}

// Resolves to null if the operator does not answer.
export async function ask(path, query = {}) {
  try {
    const response = await fetch(`api/${path}?${new URLSearchParams(query)}`, {
      signal: AbortSignal.timeout(8000),
    });
    return response.ok ? await response.json() : null;
  } catch {
    return null;
  }
}
