// Renders the API reference from the OpenAPI document.
import { createElement } from "./dom.js";
import { renderInline } from "./markdown.js";

const openApiDocument = await (await fetch("openapi.json")).json();
const page = document.getElementById("reference");

function renderType(schema = {}) {
  if (schema.$ref) {
    const name = schema.$ref.split("/").pop();
    return [createElement("a", { href: `#${name}` }, name)];
  }
  if (schema.anyOf) return schema.anyOf.flatMap((item, index) => [index ? " or " : "", ...renderType(item)]);
  if (schema.enum) return [schema.enum.join(" | ")];
  return schema.type === "array" ? ["list of ", ...renderType(schema.items)] : [schema.type ?? "any"];
}

function renderTable(rows) {
  const renderRow = ([name, schema, text]) =>
    createElement("tr", {}, createElement("td", {}, createElement("code", {}, name)), createElement("td", {}, renderType(schema)), createElement("td", {}, renderInline(text ?? "")));
  return rows.length ? createElement("div", { class: "table" }, createElement("table", {}, rows.map(renderRow))) : "";
}

const getBodySchema = (body) => Object.values(body.content ?? {})[0]?.schema ?? { type: "" };

for (const [path, methods] of Object.entries(openApiDocument.paths)) {
  for (const [method, route] of Object.entries(methods)) {
    page.append(
      createElement("h2", {}, createElement("code", {}, `${method.toUpperCase()} ${path}`)),
      createElement("p", {}, renderInline(route.description ?? "")),
      renderTable([
        ...(route.parameters ?? []).map((item) => [item.name, item.schema, `In the ${item.in}. ${item.description ?? ""}`]),
        ...(route.requestBody ? [["body", getBodySchema(route.requestBody)]] : []),
        ...Object.entries(route.responses).map(([status, response]) => [status, getBodySchema(response), response.description]),
      ]),
    );
  }
}
for (const [name, schema] of Object.entries(openApiDocument.components.schemas)) {
  const formatFieldName = (field) => (schema.required?.includes(field) ? field : `${field}?`);
  const fields = Object.entries(schema.properties ?? {}).map(([field, item]) => [formatFieldName(field), item, item.description]);
  page.append(createElement("h2", { id: name }, name), renderTable(fields));
}
