// The API's reference. It starts with the token that the explorer holds in this tab.

import { request, token } from "./state/api.js";

/** The form would fill a default in and send it, and some defaults depend on the data unless they are given. @param {Row} parameter */
function startEmpty(parameter) {
  const { default: usual, ...schema } = parameter.schema;
  if (usual !== undefined)
    Object.assign(parameter, { schema, description: `${parameter.description} Default: \`${usual}\`.` });
}

const spec = await request("openapi.json");
for (const route of Object.values(spec.paths).flatMap(Object.values)) route.parameters?.forEach(startEmpty);
const page = SwaggerUIBundle({
  spec: { ...spec, servers: [{ url: new URL(".", location.href).href.replace(/\/$/, "") }] },
  dom_id: "#swagger-ui",
  deepLinking: true,
  validatorUrl: null,
  onComplete: () => token() && page.preauthorizeApiKey("HTTPBearer", token()),
});
