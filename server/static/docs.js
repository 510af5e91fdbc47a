// The API's reference. It starts with the token that the explorer holds in this tab.

import { token } from "./state/api.js";

const page = SwaggerUIBundle({
  url: "openapi.json",
  dom_id: "#swagger-ui",
  deepLinking: true,
  validatorUrl: null,
  onComplete: () => token() && page.preauthorizeApiKey("HTTPBearer", token()),
});
