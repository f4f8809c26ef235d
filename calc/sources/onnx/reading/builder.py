"""Turn the parsed file into a Program: inline its functions, make its names unique, and sort its nodes."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, OperatorSetIdProto, TensorProto

from calc.network.shapes import TensorInfo
from calc.sources.onnx.element_types import element_type
from calc.sources.onnx.graph import Node, Weight
from calc.sources.onnx.program import Body, BoundNode, Operation, Pool, Program, loop_counters
from calc.sources.onnx.reading.metadata import Metadata
from calc.sources.onnx.reading.parameters import (
    adopt_stand_ins,
    check_weights_declared,
    possibly_tied,
    recorded_names,
)
from calc.sources.onnx.reading.stored_tensors import Store, checked_shape, external_offset
from calc.sources.onnx.reading.topological_sort import topologically_sorted
from calc.sources.onnx.reading.validation import FunctionKey, check_count, check_depth, check_expansion, damaged
from calc.sources.onnx.reading.value_info import declarations, declared_input

_LONGEST_PREFIX = 300  # calls nest, and each name inside would repeat them all
_NOTHING: Mapping[str, Any] = {}
_ATTRIBUTES: Mapping[int, Callable[[AttributeProto], object]] = {
    AttributeProto.INT: lambda attribute: attribute.i,
    AttributeProto.FLOAT: lambda attribute: attribute.f,
    AttributeProto.STRING: lambda attribute: attribute.s.decode(errors="replace"),
    AttributeProto.INTS: lambda attribute: tuple(attribute.ints),
    AttributeProto.FLOATS: lambda attribute: tuple(attribute.floats),
    AttributeProto.STRINGS: lambda attribute: tuple(text.decode(errors="replace") for text in attribute.strings),
}


@dataclass
class _Scope:
    """What names mean inside one graph or one call of a function."""

    opsets: Mapping[str, int]
    depth: int = 0
    outer: "_Scope | None" = None
    prefix: str = ""
    arguments: Mapping[str, AttributeProto] | None = None  # the attributes of the call
    metadata: Mapping[str, str] = field(default_factory=dict)
    names: dict[str, str] = field(default_factory=lambda: {"": ""})

    def find(self, name: str, reader: str) -> str:
        if name in self.names:
            return self.names[name]
        if self.outer is None:
            raise damaged(f"{reader} reads the tensor {name!r}, which nothing produces.")
        return self.outer.find(name, reader)


class _Names:
    """Hands out each name once."""

    def __init__(self) -> None:
        self._uses: dict[str, int] = {}

    def unique(self, wanted: str) -> str:
        name = wanted
        while name in self._uses:
            self._uses[wanted] += 1
            name = f"{wanted}_{self._uses[wanted]}"
        self._uses[name] = 0
        return name


def build(model: ModelProto, store: Store) -> Program:
    return _Builder(model, store).program()


def opset_versions(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in imports}


class _Builder:
    def __init__(self, model: ModelProto, store: Store) -> None:
        self._model, self._store = model, store
        self._functions = {(each.domain, each.name, each.overload): each for each in model.functions}
        self._tensor_names, self._node_names = _Names(), _Names()
        self._pool = Pool()
        self._operations: dict[object, Operation] = {}
        self._constants: dict[bytes, TensorInfo] = {}
        self._matrices: dict[str, TensorProto] = {}
        self._graphs: list[tuple[GraphProto, Mapping[str, str]]] = []
        self._count = 0

    def program(self) -> Program:
        graph = self._model.graph
        if self._functions:
            check_expansion(graph.node, self._functions)
        check_weights_declared(graph)
        main = self._body(graph, _Scope(opset_versions(self._model.opset_import)))
        producers: dict[str, BoundNode] = {}
        consumers: defaultdict[str, list[Node]] = defaultdict(list)
        bodies = list(main.nested())
        for body in bodies:
            for step in body.steps:
                for name, info in loop_counters(step) if step.bodies else ():
                    body.add_weight(Weight(name, info.shape, info.dtype, source="constant"), info)
                for name in step.node.outputs:
                    producers[name] = step
                for name in step.node.inputs:
                    consumers[name].append(step.node)
        for body, name in possibly_tied(bodies, self._matrices.keys(), consumers):
            sample, transposed = self._store.samples(self._matrices[name])
            body.weights[name] = replace(body.weights[name], sample=sample, transposed_sample=transposed)
        if self._model.ir_version >= 4:  # before that, every initializer had to be listed
            for name in main.weights.keys() & set(main.inputs):
                main.weights[name] = replace(main.weights[name], overridable=True)
        for name in main.weights.keys() & recorded_names(graph, "BUFFER"):
            main.weights[name] = replace(main.weights[name], buffer=True)
        listed = [declared_input(value) for value in graph.input if value.name not in main.weights]
        inputs = adopt_stand_ins(main, listed, consumers, self._model.producer_name == "pytorch")
        weights = {name: weight for body in bodies for name, weight in body.weights.items()}
        stored = {name: info for body in bodies for name, info in body.stored.items()}
        return Program(main, inputs, declarations(self._graphs), producers, dict(consumers), weights, stored)

    def _body(self, graph: GraphProto, scope: _Scope) -> Body:
        body = Body()
        for tensor in graph.initializer:
            if tensor.name not in scope.names:
                name = self._define(tensor.name, scope)
                info = self._pool.shared(self._store.info(tensor, name))
                body.add_weight(Weight(name, info.shape, info.dtype, external_offset=external_offset(tensor)), info)
                if len(info.shape) == 2:
                    self._matrices[name] = tensor
        for sparse in graph.sparse_initializer:
            name = self._define(sparse.values.name, scope)
            info = TensorInfo(checked_shape(tuple(sparse.dims), name), element_type(sparse.values.data_type))
            body.add_weight(Weight(name, info.shape, info.dtype), info)
        body.inputs = tuple(scope.names.get(each.name) or self._define(each.name, scope) for each in graph.input)
        self._add_nodes(graph.node, scope, body)
        body.outputs = tuple(scope.find(each.name, "The graph's list of outputs") for each in graph.output)
        if not all(body.outputs):
            raise damaged("One of the graph's outputs has no name.")
        body.steps = topologically_sorted(body.steps)
        self._graphs.append((graph, scope.names))
        return body

    def _define(self, name: str, scope: _Scope) -> str:
        if not isinstance(name, str) or not name:
            raise damaged("A tensor has no readable name.")
        if name in scope.names:
            raise damaged(f"The tensor {name!r} is defined twice.")
        scope.names[name] = unique = self._tensor_names.unique(scope.prefix + name)
        return unique

    def _add_nodes(
        self, nodes: Sequence[NodeProto], scope: _Scope, body: Body, results: Mapping[str, str] = _NOTHING
    ) -> None:
        """`results` gives the caller's names for the outputs of a function."""
        check_depth(scope.depth)
        self._count += len(nodes)
        check_count(self._count)
        scope.names.update(results)
        nodes = nodes[:]  # slicing a protobuf list is quicker than iterating over it
        defined = [
            tuple([name and (results.get(name) or self._define(name, scope)) for name in proto.output[:]])
            for proto in nodes
        ]
        for proto, outputs in zip(nodes, defined, strict=True):
            if scope.arguments is not None:
                proto = _with_arguments(proto, scope.arguments)
            op = proto.op_type
            if op == "Constant" and len(outputs) == len(proto.attribute) == 1:
                self._add_constant(proto.attribute[0], outputs[0], body)
                continue
            domain, given = proto.domain, proto.name
            if not (isinstance(op, str) and isinstance(domain, str) and isinstance(given, str) and op):
                raise damaged("A node has no readable name or operator.")
            name = self._node_names.unique(scope.prefix + (given or op))
            known = scope.names
            inputs = tuple([known.get(each) or scope.find(each, f"The node {name!r}") for each in proto.input[:]])
            metadata = Metadata(proto) if proto.metadata_props else scope.metadata
            if self._functions and (key := (domain, op, proto.overload)) in self._functions:
                self._inline(key, proto, Node(name, op, domain, inputs, outputs, _NOTHING, metadata), scope, body)
                continue
            domain = _domain(domain)
            operation, bodies = self._operation(proto, domain, op, outputs, scope)
            node = Node(name, op, domain, inputs, outputs, operation.attributes, metadata)
            body.steps.append(BoundNode(node, operation, bodies))

    def _add_constant(self, attribute: AttributeProto, name: str, body: Body) -> None:
        key = attribute.SerializeToString()
        if (info := self._constants.get(key)) is None:
            info = self._constants[key] = self._pool.shared(self._store.constant(attribute, name))
        if name:
            body.add_weight(Weight(name, info.shape, info.dtype, source="constant"), info)
            if len(info.shape) == 2 and attribute.name == "value":
                self._matrices[name] = attribute.t

    def _operation(
        self, proto: NodeProto, domain: str, op: str, outputs: tuple[str, ...], scope: _Scope
    ) -> tuple[Operation, Mapping[str, Body]]:
        listed, opset = proto.attribute[:], scope.opsets.get(domain, 1)
        bodies: dict[str, Body] = {}
        for each in listed:
            if each.type == AttributeProto.GRAPH:
                inner = replace(scope, depth=scope.depth + 1, outer=scope, names={"": ""})
                bodies[each.name] = self._body(each.g, inner)
        content = object() if bodies else tuple(map(AttributeProto.SerializeToString, listed))
        key = (domain, op, opset, content, *map(bool, outputs))
        if (operation := self._operations.get(key)) is None:
            attributes = {each.name: _ATTRIBUTES[each.type](each) for each in listed if each.type in _ATTRIBUTES}
            for each in listed:
                if each.type == AttributeProto.TENSOR:  # as ConstantOfShape has
                    info = self._store.info(each.t, proto.name)
                    attributes[f"{each.name}_type"] = each.t.data_type
                    attributes[each.name] = () if info.value is None else tuple(info.value.ravel().tolist())
            operation = self._operations[key] = Operation(proto, attributes, opset)
        return operation, bodies or _NOTHING

    def _inline(self, key: FunctionKey, proto: NodeProto, call: Node, caller: _Scope, body: Body) -> None:
        function = self._functions[key]
        scope = _Scope(
            opsets={**caller.opsets, **opset_versions(function.opset_import)},
            depth=caller.depth + 1,
            prefix=f"{call.name[-_LONGEST_PREFIX:]}/",
            arguments={each.name: each for each in (*function.attribute_proto, *proto.attribute)},
            metadata=call.metadata,
        )
        scope.names |= dict.fromkeys(function.input, "") | dict(zip(function.input, call.inputs, strict=False))
        if len(call.outputs) > len(function.output):
            raise damaged(f"The node {call.name!r} takes more outputs than its function has.")
        wanted = [(inner, outer) for inner, outer in zip(function.output, call.outputs, strict=False) if outer]
        computed = {name for node in function.node for name in node.output}
        results = {inner: outer for inner, outer in wanted if inner and inner in computed}
        self._add_nodes(function.node, scope, body, results)
        for inner, outer in wanted:
            if results.get(inner) != outer:  # an input handed straight back, or one result given twice
                source = scope.find(inner, f"The function {call.op!r}")
                operation, _ = self._operation(NodeProto(op_type="Identity"), "", "Identity", (outer,), scope)
                node = Node(self._node_names.unique(call.name), "Identity", "", (source,), (outer,), {}, call.metadata)
                body.steps.append(BoundNode(node, operation, _NOTHING))


def _domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def _with_arguments(proto: NodeProto, arguments: Mapping[str, AttributeProto]) -> NodeProto:
    """A function's node, with the call's attributes in place of references to them."""
    if not any(each.ref_attr_name for each in proto.attribute):
        return proto
    resolved = NodeProto()
    resolved.CopyFrom(proto)
    del resolved.attribute[:]
    for each in proto.attribute:
        if source := arguments.get(each.ref_attr_name) if each.ref_attr_name else each:
            resolved.attribute.append(source)
            resolved.attribute[-1].name = str(each.name)
    return resolved
