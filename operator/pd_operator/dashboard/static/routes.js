// The page's addresses, and the operator's. All are relative, so it works behind a proxy's prefix.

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

export async function ask(path, query = {}) {
  const response = await fetch(`api/${path}?${new URLSearchParams(query)}`, {
    signal: AbortSignal.timeout(8000),
  });
  if (!response.ok) throw new Error(`The operator answered ${response.status}.`);
  return response.json();
}
